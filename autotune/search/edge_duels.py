"""Shares out the sizes below one searched row among the kernels that contend for them, on the GPU."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..measure.reports import Failure
from ..runtime.signature import Shape
from ..spaces.space import Candidate
from ..tables.format import Result
from .edges import MARGIN, MOST_SCANNED, changes, find_edges, handovers
from .playoff import Judge

FLATTERY = 0.03  # the most that a quick duel overstates our lead


class _Faulty(Exception):
    def __init__(self, candidate: Candidate) -> None:
        self.candidate = candidate


def divide_gap(
    judge: Judge, lowest: Shape, upper: Result, contenders: list[Candidate], challenger: Candidate, step: int
) -> list[Result]:
    """The rows from `lowest` to `upper`, each verified over its own range, or none if no contender is right.

    The first contender is `upper`'s kernel. `challenger` is the one that tries for sizes that fall to the vendor.
    """
    try:
        return _verified_rows(judge, lowest, upper, contenders, challenger, step)
    except _Faulty as fault:
        others = [other for other in contenders if other != fault.candidate]
    if contenders[0] not in others:
        if not (heir := judge.decide(upper.shape, lowest, others)):
            return []
        upper = replace(heir, study=upper.study, extra=upper.extra)
        others = list(dict.fromkeys([judge.space.candidate(heir.variant, heir.config), *others]))
    return divide_gap(judge, lowest, upper, others, challenger if challenger in others else others[0], step)


def with_lows(rows: Sequence[Result], lowest: Shape, axis: str) -> list[tuple[Result, Shape]]:
    """Each of a gap's rows, with the smallest call that it serves."""
    lows = [lowest, *({**lowest, axis: int(row.shape[axis]) + 1} for row in rows[:-1])]
    return list(zip(rows, lows, strict=True))


def _verified_rows(
    judge: Judge, lowest: Shape, upper: Result, contenders: list[Candidate], challenger: Candidate, step: int
) -> list[Result]:
    space = judge.space
    [axis] = space.op.signature.axes
    own, unclaimed = contenders[0], list[Shape]()

    def decide(size: int) -> Result | None:
        shape = {**upper.shape, axis: size}
        row = judge.decide(shape, lowest, contenders, margin=MARGIN)
        if row is None and not space.broken_constraint(own, shape, judge.worker.host.gpu):
            unclaimed.append(shape)
        return row

    edges = find_edges(axis, step, lowest[axis], upper, decide) if len(contenders) > 1 else []
    if vendor := next((contender for contender in contenders if contender in space.vendors()), None):
        scan = _Scan(judge, axis, vendor, challenger)
        edges = changes(
            [part for row, low in with_lows([*edges, upper], lowest, axis) for part in scan.split(row, low)]
        )
    rows = [*edges, replace(upper, edges_measured=True)]
    claims = [(space.candidate(row.variant, row.config), row.shape, low) for row, low in with_lows(rows, lowest, axis)]
    for candidate, shape, low in [*claims, *((own, shape, shape) for shape in unclaimed)]:
        if not judge.is_right(candidate, shape, low):
            raise _Faulty(candidate)
    return rows


@dataclass(frozen=True)
class _Scan:
    """Gates a generated kernel at each size of a row's range, and times it there against the vendor's."""

    judge: Judge
    axis: str
    vendor: Candidate
    challenger: Candidate

    def split(self, row: Result, low: Shape) -> list[Result]:
        """The rows from `low` up to and including `row`."""
        sizes, ours = range(low[self.axis], int(row.shape[self.axis])), row.backend != "vendor"
        kernel = self.judge.space.candidate(row.variant, row.config) if ours else self.challenger
        if not (ours or self._can_challenge(low, sizes)):
            return [row]
        found = handovers(sizes, ours, lambda size, lag: self._is_within(kernel, {**low, self.axis: size}, lag))
        edges = (self._row(kernel if back else self.vendor, {**low, self.axis: size}) for size, back in found[::-1])
        return [*edges, row]

    def _can_challenge(self, low: Shape, sizes: range) -> bool:
        """A win at a sample of sizes would say nothing of those between."""
        if self.challenger in self.judge.space.vendors() or len(sizes) >= MOST_SCANNED:
            return False
        return all(self._takes(self.challenger, {**low, self.axis: size}) for size in sizes)

    def _takes(self, candidate: Candidate, shape: Shape) -> bool:
        return not self.judge.space.broken_constraint(candidate, shape, self.judge.worker.host.gpu)

    def _is_within(self, kernel: Candidate, shape: Shape, most_lag: float) -> bool:
        """A quick duel settles a clear win, and a failure to displace the vendor. A race settles the rest."""
        space, worker = self.judge.space, self.judge.worker
        if not self._takes(kernel, shape):
            return most_lag > 0  # dispatch passes the kernel by here, so whoever has the range keeps it
        folder = self.judge.builder.build(space, kernel, shape, worker.host.gpu.arch).result().folder
        lag = worker.lag(space.op.name, shape, folder)
        if isinstance(lag, Failure):
            raise self._fault(kernel, shape, lag)
        if lag <= most_lag - FLATTERY or not self._takes(self.vendor, shape):
            return True
        if lag > most_lag and most_lag < 0:
            return False
        race = worker.race(space.op.name, shape, [folder])
        if isinstance(race, Failure):
            raise self._fault(kernel, shape, race)
        return race.kernels[0].time_us / race.baseline.time_us - 1 <= most_lag

    def _fault(self, kernel: Candidate, shape: Shape, failure: Failure) -> _Faulty:
        self.judge.report(kernel, shape, failure)
        return _Faulty(kernel)

    def _row(self, candidate: Candidate, shape: Shape) -> Result:
        if row := self.judge.decide(shape, shape, [candidate]):
            return row
        raise _Faulty(candidate)
