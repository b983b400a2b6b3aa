"""Keeps a table's edge rows true to the searched rows around them."""

from dataclasses import replace

from ..measure.reports import TooLarge
from ..ops import Operation
from ..runtime.signature import Shape, describe
from ..tables.format import Result
from ..tables.rows import lowest_served
from ..tables.store import Results
from .edges import MARGIN, find_edges
from .playoff import Judge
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


def measure_edges(judge: Judge, results: Results, key: Shape, deadline: float) -> None:
    """Measures below each searched row of `key` that is still waiting for it."""
    op, host = judge.space.op, judge.worker.host
    searched = _searched(op, results.table(op, host.gpu).rows, key)
    for lower, upper in zip([None, *searched], searched, strict=False):
        if op.edge_step and not upper.edges_measured:
            check_time(deadline)
            try:
                _measure_gap(judge, results, lower, upper, op.edge_step)
            except TooLarge as error:
                judge.say(f"  the edges below {describe(upper.shape)} are not measured: {error}")


def _measure_gap(judge: Judge, results: Results, lower: Result | None, upper: Result, step: int) -> None:
    space, op = judge.space, judge.space.op
    [axis] = op.signature.axes
    lowest = lowest_served(op, upper.shape, [lower.shape] if lower else [])
    own, *below = (space.searchable(row.variant, row.config) for row in (upper, lower) if row)
    if own is None:
        return
    contenders = list(dict.fromkeys([own, *space.vendors(), *filter(None, below)]))

    def decide(size: int) -> Result | None:
        return judge.decide({**upper.shape, axis: size}, lowest, contenders, margin=MARGIN)

    edges = find_edges(axis, step, lowest[axis], upper, decide) if len(contenders) > 1 else []
    for edge in edges:
        judge.say(f"  edge: {space.candidate(edge.variant, edge.config)} serves up to {describe(edge.shape)}")

    def add(rows: list[Result]) -> list[Result]:
        if upper not in rows:  # another process has been here since
            return rows
        kept = [replace(row, edges_measured=True) if row == upper else row for row in rows]
        return kept + [edge for edge in edges if all(edge.shape != row.shape for row in rows)]

    results.update(op, *judge.worker.host, add)
