"""Finds the bound program for a call's key, and on a new key binds one."""

import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from .binder import Binder, Memo
from .dispatch import Dispatcher
from .program import Program, Sites
from .promises import Promise
from .symbols import Bound, Number, Trace

if TYPE_CHECKING:
    from .launcher import Card

# All that a program depends on but numbers, and then the numbers: shapes, strides and sizes.
Key = tuple[Any, tuple[Sequence[int | None], ...]]
OpenCard = Callable[[torch.device], "Card | None"]


def open_card(device: torch.device) -> "Card | None":
    if device.type != "cuda":
        return None
    from .launcher import card  # a CPU call never needs the driver

    return card(device.index)


def preload(kernels: Path, device: torch.device | str | int) -> None:
    if torch.cuda.is_available() and torch.device(device).type == "cuda":
        from .launcher import load_kernels

        with torch.cuda.device(device):
            load_kernels(kernels, torch.cuda.current_device())


def tuned_operations(dispatchers: Mapping[str, Dispatcher], device: torch.device | str | int) -> list[str]:
    if not torch.cuda.is_available() or torch.device(device).type != "cuda":
        return []
    from .launcher import describe_gpu

    with torch.cuda.device(device):
        gpu = describe_gpu(torch.cuda.current_device())
    return [name for name, dispatcher in dispatchers.items() if dispatcher.has_rows(gpu)]


class Replayer(threading.local):
    """A bound launch owns its argument buffer, so each thread has its own."""

    def __init__(self, label: str, dispatchers: Mapping[str, Dispatcher], cards: OpenCard = open_card) -> None:
        self.runs = Memo()  # a Bound by Key
        self._label, self.dispatchers, self._cards = label, dispatchers, cards
        self._binders = Memo()
        self._sites: Sites = {}

    def bind(
        self, key: Key, device: torch.device, promises: Sequence[Promise],
        write: Callable[[Program, Iterator[Number]], None],
    ) -> Bound:  # fmt: skip
        """`write` traces the call, and runs only if no earlier trace fits. It gets the key's numbers."""
        structure, numbers = (key[0], *map(len, key[1])), [*itertools.chain(*key[1])]
        binder = self._binders.get(structure) or self._binders.remember(structure, Binder(self._label, numbers))
        bound: Bound = binder.bind(functools.partial(self._trace, device, promises, write), *numbers)
        self.runs.remember(key, bound)
        return bound

    def _trace(
        self, device: torch.device, promises: Sequence[Promise], write: Callable[[Program, Iterator[Number]], None],
        trace: Trace, numbers: list[Number],
    ) -> tuple[()]:  # fmt: skip
        write(program := self.new_program(trace, device, promises), iter(numbers))
        if program.card and program.card.has_others:
            trace.wrapper = program.card.on_this
        return ()

    def new_program(self, trace: Trace, device: torch.device, promises: Sequence[Promise]) -> Program:
        return Program(trace, self.dispatchers, self._cards(device), self._sites, promises)
