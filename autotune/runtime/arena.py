"""Lays a program's temporaries out in one allocation, in a way that is right for any sizes."""

import functools
from collections.abc import Iterable, Mapping

from .symbols import Number, Symbol, most, value_of
from .views import Memory, padded


def stacked(lives: Mapping[Memory, range]) -> tuple[dict[Memory, Number], Number]:
    """Each one's start, and the bytes of all. `lives` has the entries of the program during which each is in use.

    The largest go first, onto shelves whose members are never in use together. Shelf by shelf, each then drops until it
    meets one that is in use with it. The traced sizes decide only that order.
    """
    shelves: list[tuple[set[int], list[Memory]]] = []
    filled = (memory for memory in lives if isinstance(memory.nbytes, Symbol) or memory.nbytes)
    for memory in sorted(filled, key=lambda memory: -value_of(memory.nbytes)):
        if not (shelf := next((one for one in shelves if one[0].isdisjoint(lives[memory])), None)):
            shelves.append(shelf := (set(), []))
        shelf[0].update(lives[memory])
        shelf[1].append(memory)
    starts, heights = dict[Memory, Number].fromkeys(lives, 0), dict[int, Number]()
    for memory in (memory for _, members in shelves for memory in members):
        starts[memory] = padded(_highest(heights[entry] for entry in lives[memory] if entry in heights))
        heights |= dict.fromkeys(lives[memory], starts[memory] + memory.nbytes)
    return starts, _highest(heights.values())


def _highest(heights: Iterable[Number]) -> Number:
    distinct = {id(height): height for height in heights}
    return functools.reduce(most, distinct.values()) if distinct else 0
