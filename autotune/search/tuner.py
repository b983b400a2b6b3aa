"""Tunes the shapes of one operation, and saves each row as soon as it is decided."""

import itertools
import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..errors import UserError
from ..measure.reports import Failure, TooLarge
from ..runtime.signature import Shape, describe
from ..spaces.space import Candidate
from ..tables.format import Result
from ..tables.rows import build_forms, lowest_served
from ..tables.store import Results
from .edge_rows import measure_edges, with_searched_row
from .playoff import Judge
from .sampler import Sampler
from .schedule import tops_first
from .study import Study, study_name
from .trials import FINALISTS, check_time, run_trials

WARM_ROWS = 8


@dataclass(frozen=True)
class Budget:
    trials: int
    seed: int = 0
    deadline: float = math.inf  # on time.monotonic's clock
    redo: bool = False  # holds a play-off even for a row that its trials have decided already


@dataclass
class Summary:
    rows: list[tuple[str, Result]] = field(default_factory=list)  # with their operation
    seconds: list[float] = field(default_factory=list)  # for each shape that was searched in this run
    skipped: list[str] = field(default_factory=list)


class Tuner:
    def __init__(self, judge: Judge, results: Results, budget: Budget, known: Sequence[Result] = ()) -> None:
        """`known` are rows from any card or folder, which lend their kernels as warm starts."""
        self._judge, self._results, self._budget, self._known = judge, results, budget, known
        self._space, self._op, self._host = judge.space, judge.space.op, judge.worker.host
        self._last_finalists: list[Candidate] = []

    def tune(self, shapes: Sequence[Shape], summary: Summary) -> None:
        """Raises OutOfTime at the deadline.

        An axis's top row comes first, and the others follow from the bottom up, each with its edges. So in a table that
        was cut off, every size above the last finished row goes to the top row.
        """
        decided: list[Shape] = []
        try:
            self._tune_in_order(shapes, summary, decided)
        finally:  # measuring a row's edges can still change it
            rows = self._results.table(self._op, self._host.gpu).rows
            summary.rows += [(self._op.name, row) for row in rows if row.shape in decided]

    def _tune_in_order(self, shapes: Sequence[Shape], summary: Summary, decided: list[Shape]) -> None:
        op, say = self._op, self._judge.say
        self._space.require_own_candidates(shapes, self._host.gpu)
        feasible = {describe(shape): self._space.feasible(shape, self._host.gpu) for shape in shapes}
        done, began = 0, time.monotonic()
        for key in dict.fromkeys(describe(op.key(shape)) for shape in shapes):
            top, *others = tops_first(op, [s for s in shapes if describe(op.key(s)) == key], op.signature.axes)
            for shape in (top, *others):
                check_time(self._budget.deadline)
                start, done = time.monotonic(), done + 1
                try:
                    row, searched = self._tune_shape(shape, feasible[describe(shape)], shapes)
                except TooLarge as error:
                    summary.skipped.append(str(error))
                    say(f"[{done}/{len(shapes)}] skipped: {error}")
                    continue
                decided.append(shape)
                summary.seconds += [time.monotonic() - start] * searched
                left = (len(shapes) - done) * (time.monotonic() - began) / max(len(summary.seconds), 1)
                say(
                    f"[{done}/{len(shapes)}] {op.name} {describe(shape)}: {row.time_us:.2f} us, {op.baseline} "
                    f"{row.baseline_us:.2f}, {self._space.candidate(row.variant, row.config)} "
                    + (f"(about {left:.0f} s left)" if searched else "(already tuned)")
                )
                if shape is not top:
                    measure_edges(self._judge, self._results, op.key(top), self._budget.deadline, up_to=shape)
            measure_edges(self._judge, self._results, op.key(top), self._budget.deadline)

    def _tune_shape(self, shape: Shape, feasible: list[Candidate], planned: Sequence[Shape]) -> tuple[Result, bool]:
        """The row, and whether it took any work."""
        judge, op, budget = self._judge, self._op, self._budget
        study = Study(self._space, study_name(self._space, shape, *self._host))
        rows = self._results.table(op, self._host.gpu).rows
        stored = next((row for row in rows if op.order(row.shape) == op.order(shape)), None)
        is_finished = len(study.outcomes) >= min(budget.trials, len(feasible))
        if stored and stored.study == study.state and is_finished and not budget.redo:
            self._last_finalists = study.ranking()[:FINALISTS]
            return stored, False

        warm_starts = [*self._nearest([*rows, *self._known], shape)[:WARM_ROWS], *self._last_finalists]
        traits = {candidate: self._space.traits(candidate, shape, self._host.gpu) for candidate in feasible}
        sampler = Sampler(traits, budget.seed, [c for c in warm_starts if c not in study.outcomes])
        for candidate, outcome in study.outcomes.items():
            sampler.learn(candidate, outcome)
        run_trials(
            self._space, shape, study, sampler, budget.trials, judge.builder, judge.worker, budget.deadline, judge.say
        )

        self._last_finalists = study.ranking()[:FINALISTS]
        neighbours = self._nearest([row for row in rows if op.key(row.shape) == op.key(shape)], shape)
        # With no edges to measure, only the heuristics say that a kernel suits the whole range of a row.
        suitable = [c for c in neighbours[:3] if op.edge_step or c in traits]
        incumbents = [c for c in suitable if not isinstance(study.outcomes.get(c), Failure)]
        present = [row.shape for row in rows if not row.edge]
        lowest, lowest_now = lowest_served(op, shape, [*planned, *present]), lowest_served(op, shape, present)
        row = self._play_off(shape, lowest, lowest_now, [*incumbents, *self._space.vendors()], study.ranking())
        if row is None:
            raise UserError(
                f"no candidate for {op.name} at {describe(shape)} passed, for the reasons above. "
                "Correct the template, or leave out --space to search the built-in variants."
            )
        new = replace(row, study=study.state, extra=stored.extra if stored else {})
        self._results.update(op, *self._host, lambda rows: with_searched_row(op, rows, new))
        return new, True

    def _play_off(
        self, shape: Shape, lowest: Shape, lowest_now: Shape, incumbents: list[Candidate], ranking: list[Candidate]
    ) -> Result | None:
        """The row will serve from `lowest` once the planned rows exist, and from `lowest_now` until then."""
        judge, finalists = self._judge, ranking[:FINALISTS]

        def holds(candidate: Candidate) -> bool:
            lows = [lowest] if lowest == lowest_now else [lowest, lowest_now]
            return all(judge.is_right(candidate, shape, low) for low in lows)

        if row := judge.decide(shape, lowest, incumbents, finalists):
            winner = self._space.candidate(row.variant, row.config)
            # The configs of a variant share its bugs, so wrong finalists may have crowded out a right runner-up.
            fair = winner in finalists or finalists == ranking or holds(finalists[0])
            if fair and (lowest == lowest_now or judge.is_right(winner, shape, lowest_now)):
                return row
        for candidate in ranking:
            build_forms(judge.builder, self._space, candidate, shape, self._host.gpu.arch)
        valid = [c for c in incumbents if not self._space.broken_constraint(c, shape, self._host.gpu)]
        finalists = list(itertools.islice(filter(holds, ranking), FINALISTS))
        return judge.decide(shape, lowest, list(filter(holds, valid)), finalists)

    def _nearest(self, rows: Sequence[Result], shape: Shape) -> list[Candidate]:
        """The rows' kernels that are still searched, those of the most similar shapes first."""

        place = self._op.order(shape)

        def distance(row: Result) -> float:
            pairs: Iterable[tuple[Any, Any]] = zip(self._op.order(row.shape), place, strict=True)
            return sum(abs(math.log2(a / b)) if isinstance(a, int) else 0.1 * (a != b) for a, b in pairs)

        found = (self._space.searchable(row.variant, row.config) for row in sorted(rows, key=distance))
        return list(dict.fromkeys(filter(None, found)))
