"""Keeps a table's edges true to its searched rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from random import Random

from ..errors import UserError
from ..files import digest
from ..measure.reports import TooLarge
from ..ops import Operation
from ..ops.mla_decode.lengths import UNBOUNDED
from ..ops.typical_lengths import LENGTHS
from ..runtime.signature import Shape, describe
from ..tables.format import Result
from ..tables.rows import lowest_served
from ..tables.searched import owner_of_each, owners, searched_rows
from ..tables.store import Results
from ..workloads.calls import Rounding, drawn_call, to_a_tile
from .claims import Team
from .edge_heats import Field, Range
from .playoff import Judge
from .study import study_name

DRAWS = 2000  # from which a row's calls are picked. That is nearly every size of a lone axis.
UNROUNDED = 4  # times as many more for a library, which has other kernels for the sizes inside a tile


def with_searched_row(op: Operation, rows: list[Result], new: Result, redo: bool) -> list[Result]:
    """Adds or replaces a searched row, keeping the old one's unknown keys. The edges in its range no longer hold.

    Without `redo`, they do where the same search found the same winner, as after the cache was deleted.
    """
    old = next((row for row in rows if op.order(row.shape) == op.order(new.shape)), None)
    rows = [row for row in rows if row is not old]
    new = replace(new, edges_measured=False, extra=old.extra if old else {})
    if old and not redo and (old.study, old.fingerprint) == (new.study, new.fingerprint):
        return [*rows, replace(new, edges_measured=old.edges_measured)]
    return _without_edges(op, [*rows, new], new)


def _without_edges(op: Operation, rows: list[Result], owner: Result) -> list[Result]:
    return [row for row, own in zip(rows, owner_of_each(op, rows), strict=True) if not (row.edge and own == owner)]


@dataclass(frozen=True)
class EdgeFinder:
    judge: Judge
    team: Team
    results: Results
    contenders: Callable[[Shape], Field]  # for a key
    seed: int
    heats: int  # for a range that has no cliff
    regrets: list[float]  # gets those that are left
    _ranges: dict[str, list[tuple[Shape, Shape]]] = field(default_factory=dict)  # drawn calls, each after its row

    def settle(self, shape: Shape) -> bool:
        """For the searched row at `shape`. False if another worker is at it, or has changed it meanwhile."""
        study = study_name(self.judge.space, shape, *self.judge.worker.host)
        with self.team.claim(f"edges of {study}") as is_ours:
            try:
                return is_ours and self._measure(shape, study)
            except TooLarge as error:
                self.judge.say(f"  the edges of {describe(shape)} are not measured: {error}")
                return True

    def _measure(self, shape: Shape, study: str) -> bool:
        space, op, host = self.judge.space, self.judge.space.op, self.judge.worker.host
        stored = self.results.table(op, host.gpu).rows
        searched = searched_rows(op.key(shape), stored)
        row = next((one for one in searched if op.order(one.shape) == op.order(shape)), None)
        if not row or row.edges_measured or not space.searchable(row.variant, row.config):
            return True
        lowest = lowest_served(op, row.shape, (one.shape for one in searched))
        question = f"edges {digest(row.study, describe(lowest), *map(str, (row.time_us, row.winner, self.heats)))}"
        if not (found := self._if_right(self.team.decision(study, question), row, lowest)):
            calls, contenders = self._calls(row, stored), self.contenders(op.key(shape))
            found, regrets = Range(self.judge, row, lowest, contenders).divide(calls, self.heats)
            self.team.announce(study, question, found)
            self.regrets.extend(regrets)
        is_current = True

        def put(rows: list[Result]) -> list[Result]:
            nonlocal is_current
            now = searched_rows(op.key(shape), rows)
            is_current = row in now and [one.shape for one in now] == [one.shape for one in searched]
            return [one for one in _without_edges(op, rows, row) if one != row] + found if is_current else rows

        self.results.update(op, *host, put)
        if is_current and not found:
            raise UserError(
                f"no candidate for {op.name} is right from {describe(lowest)} to {describe(row.shape)}, for the "
                "reasons above. Correct the template, or leave out --space to search any built-in variants."
            )
        for edge in found[:-1] if is_current else ():
            self.judge.say(f"  edge: {edge.winner} serves {op.name} up to {describe(edge.shape)}")
        return is_current

    def _calls(self, row: Result, stored: Sequence[Result]) -> list[Shape]:
        """Each is the usual shape for its place on the axes, as dispatch sees nothing else of it.

        The rows of the key's lender take the calls that they are nearer to.
        """
        op, draw = self.judge.space.op, Random(self.seed)
        keys = {describe(key): key for key in op.signature.serving_keys(op.key(row.shape))}
        searched = [one for key in keys.values() for one in searched_rows(key, stored)]
        bound = max(UNBOUNDED, int(row.shape.get("kv_len", 0)))
        roundings: list[Rounding] = [to_a_tile, *[int] * UNROUNDED * (row.backend == "vendor")]
        drawn = (drawn_call(op, row.shape, draw, bound, rounded) for rounded in roundings * DRAWS)
        # Most rows of one model get the same draws.
        shapes = next(drawn), {"bound": bound, LENGTHS: row.shape.get(LENGTHS)}, *(one.shape for one in searched)
        if (name := digest(str(len(roundings)), *map(describe, shapes))) not in self._ranges:
            calls = op.distinct([op.at_axes(call, op.sizes(call)) for call in drawn])
            self._ranges[name] = [
                (own.shape, call) for own, call in zip(owners(op, calls, searched), calls, strict=True)
            ]
        first, *others = op.signature.axes  # of several, the first has no top row that is meant for larger calls
        own = (call for owner, call in self._ranges[name] if owner == row.shape)
        return [call for call in own if not others or op.sizes(call)[first] <= op.sizes(row.shape)[first]]

    def _if_right(self, announced: list[Result], row: Result, lowest: Shape) -> list[Result]:
        """Another host's rows, if each is right here too."""
        space, found = self.judge.space, [one if one.edge else replace(one, extra=row.extra) for one in announced]
        is_right = all(
            self.judge.is_right(space.candidate(one.variant, one.config), one.shape, lowest) for one in found
        )
        return found if is_right else []
