"""Keeps a table's edge rows true to the searched rows around them."""

from dataclasses import replace

from ..errors import UserError
from ..files import digest
from ..measure.reports import TooLarge
from ..ops import Operation
from ..runtime.signature import Shape, describe
from ..spaces.space import Candidate
from ..tables.format import Result
from ..tables.rows import lowest_served
from ..tables.store import Results
from .claims import Team
from .edge_duels import divide_gap, with_lows
from .playoff import Judge
from .study import Study, study_name
from .trials import check_time

NARROW_LOSS = 1.15  # to the vendor


def _searched(op: Operation, rows: list[Result], key: Shape) -> list[Result]:
    return sorted(
        (row for row in rows if op.key(row.shape) == key and not row.edge), key=lambda row: op.order(row.shape)
    )


def with_searched_row(op: Operation, rows: list[Result], new: Result, redo: bool) -> list[Result]:
    """Adds or replaces a searched row, keeping the old one's unknown keys. The edges on both sides no longer hold.

    Without `redo`, they do where the same search found the same winner, as after the cache was deleted.
    """
    key, here = op.key(new.shape), op.order(new.shape)
    old = next((row for row in rows if op.order(row.shape) == here), None)
    rows = [row for row in rows if row is not old]
    new = replace(new, edges_measured=False, extra=old.extra if old else {})
    if old and not redo and (old.study, old.fingerprint) == (new.study, new.fingerprint):
        return [*rows, replace(new, edges_measured=old.edges_measured)]
    if not op.edge_step:
        return [*rows, new]
    searched = _searched(op, rows, key)
    below = next((row for row in reversed(searched) if op.order(row.shape) < here), None)
    above = next((row for row in searched if op.order(row.shape) > here), None)

    def is_outdated(row: Result) -> bool:
        after = below is None or op.order(row.shape) > op.order(below.shape)
        before = above is None or op.order(row.shape) < op.order(above.shape)
        return op.key(row.shape) == key and after and before

    return [new, *(replace(row, edges_measured=False) if row is above else row for row in rows if not is_outdated(row))]


def measure_edges(judge: Judge, team: Team, results: Results, key: Shape, deadline: float, up_to: Shape | None) -> bool:
    """Measures below each searched row of `key` that is still waiting for it, as far as the row at `up_to`.

    False if another worker is at one of them, or has changed one meanwhile.
    """
    op, host = judge.space.op, judge.worker.host

    def waiting() -> dict[str, tuple[Result | None, Result]]:
        searched = _searched(op, results.table(op, host.gpu).rows, key)
        searched = [row for row in searched if up_to is None or op.order(row.shape) <= op.order(up_to)]
        gaps = (gap for gap in zip([None, *searched], searched, strict=False) if not gap[1].edges_measured)
        return {study_name(judge.space, upper.shape, *host): (lower, upper) for lower, upper in gaps}

    is_done = True
    for study in waiting():
        with team.claim(f"edges of {study}") as is_ours:
            is_done &= is_ours
            if is_ours and (gap := waiting().get(study)):
                try:
                    is_done &= _measure_gap(judge, team, results, study, *gap, deadline)
                except TooLarge as error:
                    judge.say(f"  the edges below {describe(gap[1].shape)} are not measured: {error}")
    return is_done


def _runner_up(judge: Judge, row: Result, name: str) -> Candidate | None:
    """The best generated kernel of a row that the vendor won, if it was close. The vendor is often slower below."""
    if row.backend != "vendor":
        return None
    study = Study(judge.space, name)
    return study.ranking()[0] if study.best_us() <= NARROW_LOSS * row.time_us else None


def _announced_gap(judge: Judge, announced: list[Result], lowest: Shape, upper: Result) -> list[Result]:
    """Another host's rows, if each is right here too."""
    space, gap = judge.space, [row if row.edge else replace(row, extra=upper.extra) for row in announced]
    ranges = with_lows(gap, lowest, space.op.signature.axes[0]) if gap else []
    is_right = all(judge.is_right(space.candidate(row.variant, row.config), row.shape, low) for row, low in ranges)
    return gap if is_right else []


def _measure_gap(
    judge: Judge, team: Team, results: Results, study: str, lower: Result | None, upper: Result, deadline: float
) -> bool:
    """False if it has to be measured again."""
    space, op = judge.space, judge.space.op
    lowest = lowest_served(op, upper.shape, [lower.shape] if lower else [])
    own, *below = (space.searchable(row.variant, row.config) for row in (upper, lower) if row)
    if own is None or op.edge_step is None:
        return True
    check_time(deadline)
    question = f"edges {digest(upper.study, describe(lowest), *map(str, (upper.time_us, own, *below)))}"
    if not (gap := _announced_gap(judge, team.decision(study, question), lowest, upper)):
        runner_up = _runner_up(judge, upper, study)
        contenders = list(dict.fromkeys([own, *space.vendors(), *filter(None, [*below, runner_up])]))
        gap = divide_gap(judge, lowest, upper, contenders, runner_up or own, op.edge_step)
        team.announce(study, question, gap)
    for edge in gap[:-1]:
        judge.say(f"  edge: {space.candidate(edge.variant, edge.config)} serves up to {describe(edge.shape)}")
    is_current = True

    def put(rows: list[Result]) -> list[Result]:
        nonlocal is_current
        searched = (row.shape for row in rows if not row.edge)
        is_current = upper in rows and lowest_served(op, upper.shape, searched) == lowest
        if not is_current:  # another process has been here since
            return rows
        kept = [row for row in rows if row != upper]
        return kept + [new for new in gap if all(new.shape != row.shape for row in kept)]

    results.update(op, *judge.worker.host, put)
    if is_current and not gap:
        raise UserError(
            f"no candidate for {op.name} is right from {describe(lowest)} to {describe(upper.shape)}, for the reasons "
            "above. Correct the template, or leave out --space to search any built-in variants."
        )
    return is_current
