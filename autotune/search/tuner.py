"""Tunes the shapes of one operation, and saves each row as soon as it is decided."""

import functools
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..errors import UserError
from ..measure.reports import Failure, TooLarge
from ..runtime.signature import Shape, describe
from ..spaces.space import Candidate
from ..tables.format import Result
from ..tables.rows import lowest_served
from ..tables.store import Results
from .edge_rows import measure_edges, with_searched_row
from .playoff import Judge
from .sampler import Sampler
from .schedule import tops_first
from .study import Study, study_name
from .team import Decision, Step, Team
from .trials import FINALISTS, check_time, run_trials

WARM_ROWS = 8


@dataclass(frozen=True)
class Budget:
    trials: int
    seed: int = 0
    deadline: float = math.inf  # on time.monotonic's clock
    redo: bool = False  # holds a play-off even for a row that its trials have decided already


@dataclass
class Tally:
    seconds: list[float] = field(default_factory=list)  # for each shape that was searched in this run
    skipped: list[str] = field(default_factory=list)


class Tuner:
    def __init__(
        self,
        judge: Judge,
        team: Team,
        results: Results,
        budget: Budget,
        shapes: Sequence[Shape],
        known: Sequence[Result] = (),
    ) -> None:
        """`known` are rows from any card or folder, which lend their kernels as warm starts."""
        self._judge, self._team, self._results, self._budget = judge, team, results, budget
        self._space, self._op, self._host = judge.space, judge.space.op, judge.worker.host
        self._shapes, self._waiting, self._decided = shapes, list(shapes), list[Shape]()
        self._known, self._last_finalists = known, list[Candidate]()
        self._earlier = {row.study for row in self._stored()}
        self._began, self._new_rows = 0.0, 0

    def rows(self) -> list[Result]:
        """Those decided so far, as they are stored: measuring a row's edges can still change it."""
        return [row for row in self._stored() if row.shape in self._decided]

    def steps(self, tally: Tally, *, quietly: bool = False) -> Iterator[Step]:
        """They raise OutOfTime at the deadline. `quietly` leaves out the rows that take no search here.

        An axis's top row comes first, and the others follow from the bottom up, each with its edges. So in a table that
        was cut off, every size above the last finished row goes to the top row.
        """
        op, shapes = self._op, self._shapes
        self._space.require_own_candidates(shapes, self._host.gpu)
        feasible = {describe(shape): self._space.feasible(shape, self._host.gpu) for shape in shapes}
        self._began = time.monotonic()
        for key in dict.fromkeys(describe(op.key(shape)) for shape in shapes):
            top, *others = tops_first(op, [s for s in shapes if describe(op.key(s)) == key], op.signature.axes)
            for shape in (top, *others):
                yield functools.partial(self._settle, shape, feasible[describe(shape)], tally, quietly)
                if op.edge_step and shape is not top:
                    yield functools.partial(self._settle_edges, op.key(top), shape)
            if op.edge_step:
                yield functools.partial(self._settle_edges, op.key(top), None)

    def _settle(self, shape: Shape, feasible: list[Candidate], tally: Tally, quietly: bool) -> bool:
        check_time(self._budget.deadline)
        name, start = study_name(self._space, shape, *self._host), time.monotonic()
        row: Result | TooLarge | None
        with self._team.claim(name) as is_ours:
            if not is_ours:
                return False
            study = self._team.study(self._space, name)
            is_finished = len(study.outcomes) >= min(self._budget.trials, len(feasible)) and not self._budget.redo
            try:
                row = self._reuse(shape, study) if is_finished else None
                if is_searched := row is None:
                    row = self._search(shape, study, feasible)
            except TooLarge as error:
                row = error
        self._last_finalists = study.ranking()[:FINALISTS]
        self._waiting.remove(shape)
        place = f"[{len(self._shapes) - len(self._waiting)}/{len(self._shapes)}]"
        if not isinstance(row, Result):
            tally.skipped.append(str(row))
            self._judge.say(f"{place} skipped: {row}")
            return True
        self._decided.append(shape)
        tally.seconds += [time.monotonic() - start] * is_searched
        remark = self._count(row, is_searched)
        if is_searched or not quietly:
            self._judge.say(
                f"{place} {self._op.name} {describe(shape)}: {row.time_us:.2f} us, {self._op.baseline} "
                f"{row.baseline_us:.2f}, {self._space.candidate(row.variant, row.config)} ({remark})"
            )
        return True

    def _count(self, row: Result, is_searched: bool) -> str:
        """Other workers' rows count towards the pace. Gives the end of the row's line of progress."""
        if not is_searched and row.study in self._earlier:
            return "already tuned"
        self._new_rows += 1
        left = len(self._waiting) * (time.monotonic() - self._began) / self._new_rows
        return f"about {left:.0f} s left" if is_searched else "by another worker"

    def _settle_edges(self, key: Shape, up_to: Shape | None) -> bool:
        """A gap is measured once the rows on both sides of it are final."""
        op = self._op
        if any(op.key(s) == key and (up_to is None or op.order(s) <= op.order(up_to)) for s in self._waiting):
            return False
        return measure_edges(self._judge, self._team, self._results, key, self._budget.deadline, up_to)

    def _reuse(self, shape: Shape, study: Study) -> Result | None:
        """The row that was decided on all of the study's trials, on this host or on another."""
        decision, stored = self._team.decision(study.name, _question(study)), self._stored_at(shape)
        if stored and stored.study == study.state:
            if not decision:
                self._team.announce(study.name, _question(study), Decision([stored]))
            return stored
        if not decision:
            return None
        row = decision.rows[0]
        winner = self._space.candidate(row.variant, row.config)
        unverified = (low for low in self._lows(shape) if low not in decision.verified_from)
        is_right = all(self._judge.is_right(winner, shape, low) for low in unverified)
        return self._store(row, study) if is_right else None

    def _search(self, shape: Shape, study: Study, feasible: list[Candidate]) -> Result:
        judge, op, budget, rows = self._judge, self._op, self._budget, self._stored()
        warm_starts = [*self._nearest([*rows, *self._known], shape)[:WARM_ROWS], *self._last_finalists]
        traits = {candidate: self._space.traits(candidate, shape, self._host.gpu) for candidate in feasible}
        sampler = Sampler(traits, budget.seed, [c for c in warm_starts if c not in study.outcomes])
        for candidate, outcome in study.outcomes.items():
            sampler.learn(candidate, outcome)
        run_trials(
            self._space, shape, study, sampler, budget.trials, judge.builder, judge.worker, budget.deadline, judge.say
        )

        neighbours = self._nearest([row for row in self._stored() if op.key(row.shape) == op.key(shape)], shape)
        # With no edges to measure, only the heuristics say that a kernel suits the whole range of a row.
        suitable = [c for c in neighbours[:3] if op.edge_step or c in traits]
        incumbents = [c for c in suitable if not isinstance(study.outcomes.get(c), Failure)]
        lows = self._lows(shape)
        row = judge.play_off(shape, lows, [*incumbents, *self._space.vendors()], study.ranking())
        if row is None:
            raise UserError(
                f"no candidate for {op.name} at {describe(shape)} passed, for the reasons above. "
                "Correct the template, or leave out --space to search the built-in variants."
            )
        row = self._store(row, study)
        self._team.announce(study.name, _question(study), Decision([row], list(map(dict, lows))))
        return row

    def _lows(self, shape: Shape) -> list[Shape]:
        """Where its row will serve from once the planned rows exist, and where until then, if that is elsewhere."""
        present = [row.shape for row in self._stored() if not row.edge]
        lowest, lowest_now = (lowest_served(self._op, shape, rows) for rows in ([*self._shapes, *present], present))
        return [lowest] if lowest == lowest_now else [lowest, lowest_now]

    def _store(self, row: Result, study: Study) -> Result:
        old = self._stored_at(row.shape)
        new = replace(row, study=study.state, edges_measured=False, extra=old.extra if old else {})
        self._results.update(self._op, *self._host, lambda rows: with_searched_row(self._op, rows, new))
        return new

    def _stored(self) -> list[Result]:
        return self._results.table(self._op, self._host.gpu).rows

    def _stored_at(self, shape: Shape) -> Result | None:
        return next((row for row in self._stored() if self._op.order(row.shape) == self._op.order(shape)), None)

    def _nearest(self, rows: Sequence[Result], shape: Shape) -> list[Candidate]:
        """The rows' kernels that are still searched, those of the most similar shapes first."""

        place = self._op.order(shape)

        def distance(row: Result) -> float:
            pairs: Iterable[tuple[Any, Any]] = zip(self._op.order(row.shape), place, strict=True)
            return sum(abs(math.log2(a / b)) if isinstance(a, int) else 0.1 * (a != b) for a, b in pairs)

        found = (self._space.searchable(row.variant, row.config) for row in sorted(rows, key=distance))
        return list(dict.fromkeys(filter(None, found)))


def _question(study: Study) -> str:
    return f"row after {len(study.outcomes)} trials"
