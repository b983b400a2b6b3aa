"""Shares out the sizes below one searched row among the kernels that contend for them, on the GPU."""

from collections.abc import Sequence
from dataclasses import replace

from ..measure.reports import Failure
from ..runtime.signature import Shape
from ..spaces.space import Candidate
from ..tables.format import Result
from .edges import MARGIN, cede_to_vendor, find_edges
from .playoff import Judge


def divide_gap(judge: Judge, lowest: Shape, upper: Result, contenders: list[Candidate], step: int) -> list[Result]:
    """The rows from `lowest` to `upper`, each verified over its own range. The first contender is `upper`'s kernel."""
    space, op = judge.space, judge.space.op
    [axis] = op.signature.axes
    own, unclaimed, faulty = contenders[0], list[Shape](), set[Candidate]()

    def decide(size: int) -> Result | None:
        shape = {**upper.shape, axis: size}
        row = judge.decide(shape, lowest, contenders, margin=MARGIN)
        if row is None and not space.broken_constraint(own, shape, judge.worker.host.gpu):
            unclaimed.append(shape)
        return row

    edges = find_edges(axis, step, lowest[axis], upper, decide) if len(contenders) > 1 else []
    if vendors := [contender for contender in contenders if contender in space.vendors()]:
        edges = _spare_the_vendor(judge, lowest, [*edges, upper], vendors, faulty)
    rows = [*edges, replace(upper, edges_measured=True)]
    lows = [lowest, *({**lowest, axis: int(edge.shape[axis]) + 1} for edge in edges)]
    claims = [(space.candidate(row.variant, row.config), row.shape, low) for row, low in zip(rows, lows, strict=True)]
    for candidate, shape, low in [*claims, *((own, shape, shape) for shape in unclaimed)]:
        if candidate in faulty or not judge.is_right(candidate, shape, low):
            others = [other for other in contenders if other != candidate]
            if candidate == own:
                if not (heir := judge.decide(upper.shape, lowest, others)):
                    return []
                upper = replace(heir, study=upper.study, extra=upper.extra)
                others = list(dict.fromkeys([space.candidate(heir.variant, heir.config), *others]))
            return divide_gap(judge, lowest, upper, others, step)
    return rows


def _spare_the_vendor(
    judge: Judge, lowest: Shape, rows: list[Result], vendors: list[Candidate], faulty: set[Candidate]
) -> list[Result]:
    """Runs each row's kernel at the sizes that it would serve. One that fails at any is added to `faulty`."""
    space, op, gpu = judge.space, judge.space.op, judge.worker.host.gpu
    [axis] = op.signature.axes

    def timed_at(row: Result, size: int, rivals: Sequence[Candidate] = ()) -> Result | None:
        own = space.candidate(row.variant, row.config)
        return judge.decide({**lowest, axis: size}, lowest, [own, *rivals], margin=MARGIN)

    def vendor_win(row: Result, size: int) -> Result | None:
        own, shape = space.candidate(row.variant, row.config), {**lowest, axis: size}
        if own in faulty or space.broken_constraint(own, shape, gpu):
            return None
        lag = judge.worker.lag(op.name, shape, judge.builder.build(space, own, shape, gpu.arch).result().folder)
        if isinstance(lag, Failure):
            judge.report(own, shape, lag)
            faulty.add(own)
            return None
        winner = timed_at(row, size, vendors) if lag > MARGIN / 2 else None
        return winner if winner and winner.backend == "vendor" else None

    return cede_to_vendor(axis, lowest[axis], rows, vendor_win, timed_at)
