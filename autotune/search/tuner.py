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
from ..tables.format import Result, slug
from ..tables.rows import lowest_served
from ..tables.searched import searched_rows
from ..tables.store import Results
from .claims import Task, Team
from .edge_heats import Field, Tried
from .edge_rows import EdgeFinder, with_searched_row
from .guesses import best_estimated
from .playoff import Judge
from .sampler import Sampler
from .schedule import tops_above, tops_first
from .study import Study, study_name, trial_count, trials_behind
from .trials import FINALISTS, check_time, run_trials

WARM_ROWS = 8
TRIALS_PER_HEAT = 16

Place = tuple[str, str, str]  # of a row: its card, operation and shape


@dataclass(frozen=True)
class Budget:
    trials: int
    seed: int = 0
    deadline: float = math.inf  # on time.monotonic's clock
    redo: bool = False  # holds a play-off even for a row that its trials have decided already
    only_missing: bool = False  # a shape that has a row is not searched, whatever the cache holds


@dataclass
class Tally:
    seconds: list[float] = field(default_factory=list)  # for each shape that was searched in this run
    skipped: dict[Place, str] = field(default_factory=dict)  # with the reason
    regrets: dict[str, list[float]] = field(default_factory=dict)  # by operation: those left at this run's drawn calls


@dataclass
class Search:
    """That of one row."""

    shape: Shape
    claim: str  # what a worker holds meanwhile
    tops: Sequence[Shape] = ()  # its trials may run before their rows exist, but its own row waits for them
    is_searched: bool = False  # by this worker
    seconds: float = 0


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
        self._tried = functools.cache(self._read_trials)
        self._began, self._new_rows = 0.0, 0

    def place(self, shape: Shape) -> Place:
        return slug(self._host.gpu), self._op.name, describe(shape)

    def rows(self) -> list[Result]:
        """Those decided so far, as they are stored: measuring a row's edges can still change it."""
        decided = set(map(self._op.order, self._decided))
        return [row for row in self._stored() if self._op.order(row.shape) in decided]

    def tasks(self, tally: Tally, *, quietly: bool = False) -> Iterator[Task]:
        """They raise OutOfTime at the deadline. `quietly` leaves out the rows that take no search here."""
        op = self._op
        self._space.require_candidates(self._shapes, self._host.gpu)
        keys = {describe(op.key(shape)): op.key(shape) for shape in self._shapes}.values()
        searches = [one for key in keys for one in self._searches([s for s in self._shapes if op.key(s) == key])]
        self._began = time.monotonic()
        return (functools.partial(self._settle, search, tally, quietly) for search in searches)

    def edge_tasks(self, tally: Tally) -> Iterator[Task]:
        """For when all of `tasks` are done."""
        op, budget = self._op, self._budget
        heats, regrets = -(-budget.trials // TRIALS_PER_HEAT), tally.regrets.setdefault(op.name, [])
        finder = EdgeFinder(self._judge, self._team, self._results, self._field, budget.seed, heats, regrets)

        def settle(shape: Shape) -> bool:
            check_time(budget.deadline)
            return finder.settle(shape)

        return (functools.partial(settle, shape) for shape in op.distinct(self._decided))

    def _field(self, key: Shape) -> Field:
        op, stored = self._op, self._stored()
        searches = [(op.sizes(row.shape), row.study) for row in searched_rows(key, stored)]
        found = Field([], [], searches, self._tried)
        for row in (*stored, *self._known):
            if kernel := self._space.searchable(row.variant, row.config):
                winners = found.neighbours if op.key(row.shape) == key else found.strangers
                winners.append((op.sizes(row.shape), kernel))
        return found

    def _read_trials(self, study: str) -> Tried:
        times, failed = dict[Candidate, float](), []
        for variant, config, outcome in trials_behind(study):
            if not (kernel := self._space.searchable(variant, config)):
                continue
            if isinstance(outcome, Failure):
                failed.append(kernel)
            else:
                times[kernel] = min(outcome, times.get(kernel, math.inf))
        return Tried(sorted(times, key=times.__getitem__), failed)

    def _searches(self, shapes: Sequence[Shape]) -> Iterator[Search]:
        """For the shapes of one key.

        An axis's top row comes first, and the others follow from the bottom up. So in a table that was cut off,
        every size above the last finished row goes to the top row.
        """
        ordered = tops_first(self._op, shapes, self._op.signature.axes)
        for shape, tops in zip(ordered, tops_above(self._op, ordered), strict=True):
            yield Search(shape, study_name(self._space, shape, *self._host), tops)

    def times(self, shape: Shape) -> dict[Candidate, float]:
        """Searches a shape that need not get a row, unless that has been done. Gives the trials that passed."""
        study, _ = self._finished_study(shape, self._space.feasible(shape, self._host.gpu))
        return study.times()

    def _settle(self, search: Search, tally: Tally, quietly: bool) -> bool:
        check_time(self._budget.deadline)
        shape, is_early = search.shape, any(top in self._waiting for top in search.tops)
        if is_early and search.is_searched:
            return False
        start = time.monotonic()
        with self._team.claim(search.claim) as is_claimed:
            try:
                found = (self._kept(shape) or self._find_row(search, is_early)) if is_claimed else None
            except TooLarge as error:
                tally.skipped[self.place(shape)] = str(error)
                self._judge.say(f"{self._cross_off(shape)} skipped: {error}")
                return True
        search.seconds += time.monotonic() - start
        if found is None:
            return False
        (row, is_ours), progress = found, self._cross_off(shape)
        self._decided.append(shape)
        tally.seconds += [search.seconds] * is_ours
        remark = self._count(row, is_ours)
        if is_ours or not quietly:
            self._judge.say(
                f"{progress} {self._op.name} {describe(shape)}: {row.time_us:.2f} us, {self._op.baseline} "
                f"{row.baseline_us:.2f}, {row.winner} ({remark})"
            )
        return True

    def _kept(self, shape: Shape) -> tuple[Result, bool] | None:
        """As `_find_row`, for a stored row that is to stay."""
        row = self._row_at(shape, self._stored()) if self._budget.only_missing else None
        return (row, False) if row and not row.edge and self._is_usable(row) else None

    def _is_usable(self, row: Result) -> bool:
        return self._space.searchable(row.variant, row.config) is not None

    def _cross_off(self, shape: Shape) -> str:
        self._waiting.remove(shape)
        return f"[{len(self._shapes) - len(self._waiting)}/{len(self._shapes)}]"

    def _count(self, row: Result, is_ours: bool) -> str:
        """Other workers' rows count towards the pace. Gives the end of the row's line of progress."""
        if not is_ours and row.study in self._earlier:
            return "already tuned"
        self._new_rows += 1
        left = len(self._waiting) * (time.monotonic() - self._began) / self._new_rows
        return f"about {left:.0f} s left" if is_ours else "by another worker"

    def _find_row(self, search: Search, is_early: bool) -> tuple[Result, bool] | None:
        """The row, and whether this worker decided it. None if it is too early for one."""
        feasible = self._space.feasible(search.shape, self._host.gpu)
        study, was_finished = self._finished_study(search.shape, feasible)
        search.is_searched = True
        if is_early:
            return None
        rows, announced = self._stored(), next(iter(self._team.decision(study.name, _question(study))), None)
        if was_finished and not self._budget.redo and (row := self._reuse(search.shape, study, rows, announced)):
            return row, False
        return self._decide(search.shape, feasible, study, rows, announced), True

    def _finished_study(self, shape: Shape, feasible: list[Candidate]) -> tuple[Study, bool]:
        """Runs the trials that it lacks. Also gives whether it had them all already."""
        study = self._team.study(self._space, study_name(self._space, shape, *self._host))
        was_finished = len(study.outcomes) >= min(self._budget.trials, len(feasible))
        if not was_finished:
            self._search(shape, study, feasible)
        self._last_finalists = study.ranking()[:FINALISTS]
        return study, was_finished

    def _search(self, shape: Shape, study: Study, feasible: list[Candidate]) -> None:
        judge, budget = self._judge, self._budget
        traits = {candidate: self._space.traits(candidate, shape, self._host.gpu) for candidate in feasible}
        winners = self._nearest([*self._stored(), *self._known], shape)
        warm_starts = [*winners[:WARM_ROWS], *best_estimated(traits, winners), *self._last_finalists]
        sampler = Sampler(traits, budget.seed, [c for c in warm_starts if c not in study.outcomes])
        for candidate, outcome in study.outcomes.items():
            sampler.learn(candidate, outcome)
        run_trials(
            self._space, shape, study, sampler, budget.trials, judge.builder, judge.worker, budget.deadline, judge.say
        )

    def _reuse(self, shape: Shape, study: Study, rows: list[Result], announced: Result | None) -> Result | None:
        """The row that was decided on all of the study's trials, unless this host and another disagree on it."""
        stored = self._row_at(shape, rows)
        if stored and stored.study == study.state:
            if not announced:
                self._team.announce(study.name, _question(study), [stored])
            return stored if self._kernel(stored) == self._kernel(announced or stored) else None
        if not announced:
            return None
        is_right = all(self._judge.is_right(self._kernel(announced), shape, low) for low in self._lows(shape, rows))
        return self._store(announced, study.state) if is_right else None

    def _decide(
        self, shape: Shape, feasible: list[Candidate], study: Study, rows: list[Result], announced: Result | None
    ) -> Result:
        """Ties go to another host's winner, so that hosts come to agree."""
        op, lows = self._op, self._lows(shape, rows)
        neighbours = self._nearest([row for row in rows if op.key(row.shape) == op.key(shape)], shape)
        suitable = [c for c in neighbours[:3] if c in feasible]
        suitable = [*self._nearest([announced] if announced else [], shape), *suitable]
        incumbents = [c for c in suitable if not isinstance(study.outcomes.get(c), Failure)]
        holder = self._holder(announced or self._row_at(shape, rows), study)
        row = self._judge.play_off(shape, lows, [*incumbents, *self._space.vendors()], study.ranking(), holder)
        if row is None:
            raise UserError(
                f"no candidate for {op.name} at {describe(shape)} passed, for the reasons above. "
                "Correct the template, or leave out --space to search any built-in variants."
            )
        row = self._store(row, study.state)
        self._team.announce(study.name, _question(study), [row])
        return row

    def _holder(self, row: Result | None, study: Study) -> Candidate | None:
        """The kernel of a row that came from a search as long as this one. A longer search starts with no favourite."""
        if not row or row.edge or self._budget.redo or trial_count(row.study) < len(study.outcomes):
            return None
        return self._space.searchable(row.variant, row.config)

    def _row_at(self, shape: Shape, rows: list[Result]) -> Result | None:
        return next((row for row in rows if self._op.order(row.shape) == self._op.order(shape)), None)

    def _kernel(self, row: Result) -> Candidate:
        return self._space.candidate(row.variant, row.config)

    def _lows(self, shape: Shape, rows: list[Result]) -> list[Shape]:
        """Where its row will serve from once the planned rows exist, and where until then, if that is elsewhere."""
        present = [row.shape for row in rows if not row.edge]
        lowest, lowest_now = (lowest_served(self._op, shape, others) for others in ([*self._shapes, *present], present))
        return [lowest] if lowest == lowest_now else [lowest, lowest_now]

    def _store(self, row: Result, study: str) -> Result:
        new, redo = replace(row, study=study), self._budget.redo
        self._results.update(self._op, *self._host, lambda rows: with_searched_row(self._op, rows, new, redo))
        return new

    def _stored(self) -> list[Result]:
        return self._results.table(self._op, self._host.gpu).rows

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
