"""Keeps a table's edge rows true to the searched rows around them."""

from collections.abc import Sequence
from dataclasses import replace

from ..errors import UserError
from ..measure.reports import Failure, TooLarge
from ..ops import Operation
from ..runtime.signature import Shape, describe
from ..spaces.space import Candidate
from ..tables.format import Result
from ..tables.rows import lowest_served
from ..tables.store import Results
from .edges import MARGIN, cede_to_vendor, find_edges
from .playoff import Judge
from .ranges import is_right
from .trials import check_time


def _searched(op: Operation, rows: list[Result], key: Shape) -> list[Result]:
    return sorted(
        (row for row in rows if op.key(row.shape) == key and not row.edge), key=lambda row: op.order(row.shape)
    )


def with_searched_row(op: Operation, rows: list[Result], new: Result) -> list[Result]:
    """Adds or replaces a searched row. The edges on both sides of it no longer hold."""
    rows = [row for row in rows if row.shape != new.shape]
    if not op.edge_step:
        return [*rows, new]
    key, here = op.key(new.shape), op.order(new.shape)
    searched = _searched(op, rows, key)
    below = next((row for row in reversed(searched) if op.order(row.shape) < here), None)
    above = next((row for row in searched if op.order(row.shape) > here), None)

    def is_outdated(row: Result) -> bool:
        after = below is None or op.order(row.shape) > op.order(below.shape)
        before = above is None or op.order(row.shape) < op.order(above.shape)
        return op.key(row.shape) == key and after and before

    return [new, *(replace(row, edges_measured=False) if row is above else row for row in rows if not is_outdated(row))]


def measure_edges(judge: Judge, results: Results, key: Shape, deadline: float, up_to: Shape | None = None) -> None:
    """Measures below each searched row of `key` that is still waiting for it, as far as the row at `up_to`."""
    op, host = judge.space.op, judge.worker.host
    searched = _searched(op, results.table(op, host.gpu).rows, key)
    searched = [row for row in searched if up_to is None or op.order(row.shape) <= op.order(up_to)]
    for lower, upper in zip([None, *searched], searched, strict=False):
        if op.edge_step and not upper.edges_measured:
            try:
                _measure_gap(judge, results, lower, upper, op.edge_step, deadline)
            except TooLarge as error:
                judge.say(f"  the edges below {describe(upper.shape)} are not measured: {error}")


def _measure_gap(
    judge: Judge, results: Results, lower: Result | None, upper: Result, step: int, deadline: float
) -> None:
    space, op = judge.space, judge.space.op
    lowest = lowest_served(op, upper.shape, [lower.shape] if lower else [])
    own, *below = (space.searchable(row.variant, row.config) for row in (upper, lower) if row)
    if own is None:
        return
    check_time(deadline)
    contenders = list(dict.fromkeys([own, *space.vendors(), *filter(None, below)]))
    gap = _divide(judge, lowest, upper, contenders, step)
    for edge in gap[:-1]:
        judge.say(f"  edge: {space.candidate(edge.variant, edge.config)} serves up to {describe(edge.shape)}")

    def put(rows: list[Result]) -> list[Result]:
        if upper not in rows:  # another process has been here since
            return rows
        kept = [row for row in rows if row != upper]
        return kept + [new for new in gap if all(new.shape != row.shape for row in kept)]

    results.update(op, *judge.worker.host, put)
    if not gap:
        raise UserError(
            f"no candidate for {op.name} is right from {describe(lowest)} to {describe(upper.shape)}, for the reasons "
            "above. Correct the template, or leave out --space to search the built-in variants."
        )


def _divide(judge: Judge, lowest: Shape, upper: Result, contenders: list[Candidate], step: int) -> list[Result]:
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
        if candidate in faulty or not is_right(judge, candidate, shape, low):
            others = [other for other in contenders if other != candidate]
            if candidate == own:
                if not (heir := judge.decide(upper.shape, lowest, others)):
                    return []
                upper = replace(heir, study=upper.study, extra=upper.extra)
                others = list(dict.fromkeys([space.candidate(heir.variant, heir.config), *others]))
            return _divide(judge, lowest, upper, others, step)
    return rows


def _spare_the_vendor(
    judge: Judge, lowest: Shape, rows: list[Result], vendors: list[Candidate], faulty: set[Candidate]
) -> list[Result]:
    """Runs each row's kernel at the sizes that it would serve. One that fails at any is added to `faulty`."""
    space, op, gpu = judge.space, judge.space.op, judge.worker.host.gpu
    [axis] = op.signature.axes
    own = {describe(row.shape): space.candidate(row.variant, row.config) for row in rows}
    builds = {place: judge.builder.build(space, candidate, lowest, gpu.arch) for place, candidate in own.items()}

    def timed_at(row: Result, size: int, rivals: Sequence[Candidate] = ()) -> Result | None:
        return judge.decide({**lowest, axis: size}, lowest, [own[describe(row.shape)], *rivals], margin=MARGIN)

    def vendor_win(row: Result, size: int) -> Result | None:
        shape, place = {**lowest, axis: size}, describe(row.shape)
        if own[place] in faulty or space.broken_constraint(own[place], shape, gpu):
            return None
        lag = judge.worker.lag(op.name, shape, builds[place].result().folder)
        if isinstance(lag, Failure):
            judge.say(f"  {own[place]} is out at {describe(shape)}: {lag.reason}")
            faulty.add(own[place])
            return None
        winner = timed_at(row, size, vendors) if lag > MARGIN / 2 else None
        return winner if winner and winner.backend == "vendor" else None

    return cede_to_vendor(axis, lowest[axis], rows, vendor_win, timed_at)
