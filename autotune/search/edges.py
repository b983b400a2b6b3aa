"""Which calls of a searched row to time, and which of them need an edge. Nothing here measures."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..runtime.selection import Row, takes
from ..runtime.signature import Shape
from ..spaces.space import Candidate
from .playoff import HOLDERS_MARGIN, HOLDERS_US

Sizes = Mapping[str, int]

LEAST_GAP = 0.25  # octaves between two timed calls, of a generated kernel that has shown no cliff
CLIFF_WEIGHT = 3  # for the distance of a call whose two nearest need other kernels


class Heat(NamedTuple):
    """The contenders' quick times at one call."""

    call: Shape
    sizes: Sizes
    times: dict[Candidate, float]

    @property
    def leader(self) -> Candidate:
        return min(self.times, key=self.times.__getitem__)

    def regret(self, kernel: Candidate) -> float:
        """The share by which it is slower than the best. One that has not run there has any."""
        return self.times.get(kernel, math.inf) / self.times[self.leader] - 1

    def suits(self, kernel: Candidate) -> bool:
        """A near tie adds no row."""
        return self.times.get(kernel, math.inf) <= self.times[self.leader] * (1 + HOLDERS_MARGIN) + HOLDERS_US


def octaves(one: Sizes, other: Sizes) -> float:
    return sum(abs(math.log2(one[axis] / other[axis])) for axis in one)


def next_call(untimed: Sequence[Sizes], heats: Sequence[Heat], is_erratic: bool) -> Sizes | None:
    """The farthest from those that are timed. So the first is just above the row below, where cliffs are steepest.

    `heats` starts with the row's own. Where its kernel `is_erratic`, no call is too near to the others.
    """

    def need(call: Sizes) -> float:
        nearest, *others = sorted(heats, key=lambda heat: octaves(call, heat.sizes))[:2]
        is_cliff = not any(all(heat.suits(kernel) for heat in (nearest, *others)) for kernel in nearest.times)
        return octaves(call, nearest.sizes) * (CLIFF_WEIGHT if is_cliff else 1)

    call = max(untimed, key=need, default=None)
    return call if call and (is_erratic or len(heats) == 1 or need(call) >= LEAST_GAP) else None


def from_the_top(heats: Sequence[Heat], searched: Sizes) -> list[Heat]:
    """An edge takes no call that comes before its own in this order, so each is decided once.

    The searched row's own limit counts as the highest, because an edge that has it takes any size on that axis.
    """

    def reach(heat: Heat) -> list[float]:
        return [math.inf if size == searched[axis] else size for axis, size in heat.sizes.items()]

    return sorted(heats, key=reach, reverse=True)


def challenger(heat: Heat, heats: Sequence[Heat], searched: Sizes) -> Candidate:
    """Of those that suit that call, the one that also suits the most of the others that its edge would take."""
    taken = [other for other in heats if takes(Row(heat.sizes, "", searched), Row(searched, ""), other.sizes)]

    def cost(kernel: Candidate) -> tuple[int, float]:
        return sum(not other.suits(kernel) for other in taken), sum(other.regret(kernel) for other in taken)

    return min(filter(heat.suits, heat.times), key=cost)
