"""Tunes the shapes of one operation, and saves each row as soon as it is decided."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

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
from .study import Study, study_name
from .trials import check_time, run_trials

FINALISTS = 5
WARM_ROWS = 8


@dataclass(frozen=True)
class Budget:
    trials: int
    seed: int = 0
    deadline: float = math.inf  # on time.monotonic's clock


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
        """Raises OutOfTime at the deadline. A key's top row comes first, so a cut-off table still clamps to it."""
        op, say = self._op, self._judge.say
        feasible = {describe(shape): self._space.feasible(shape, self._host.gpu) for shape in shapes}
        done = 0
        for key in dict.fromkeys(describe(op.key(shape)) for shape in shapes):
            *others, top = sorted((shape for shape in shapes if describe(op.key(shape)) == key), key=op.order)
            for shape in (top, *others):
                check_time(self._budget.deadline)
                start, done = time.monotonic(), done + 1
                try:
                    row, searched = self._tune_shape(shape, feasible[describe(shape)], shapes)
                except TooLarge as error:
                    summary.skipped.append(str(error))
                    say(f"[{done}/{len(shapes)}] skipped: {error}")
                    continue
                summary.rows.append((op.name, row))
                summary.seconds += [time.monotonic() - start] * searched
                left = (len(shapes) - done) * sum(summary.seconds) / max(len(summary.seconds), 1)
                say(
                    f"[{done}/{len(shapes)}] {op.name} {describe(shape)}: {row.time_us:.2f} us, {op.baseline} "
                    f"{row.baseline_us:.2f}, {self._space.candidate(row.variant, row.config)} "
                    + (f"(about {left:.0f} s left)" if searched else "(already tuned)")
                )
            measure_edges(self._judge, self._results, op.key(top), self._budget.deadline)

    def _tune_shape(self, shape: Shape, feasible: list[Candidate], planned: Sequence[Shape]) -> tuple[Result, bool]:
        """The row, and whether it took any work."""
        judge, op, budget = self._judge, self._op, self._budget
        study = Study(self._space, study_name(self._space, shape, *self._host))
        rows = self._results.table(op, self._host.gpu).rows
        stored = next((row for row in rows if row.shape == shape), None)
        if stored and stored.study == study.name and len(study.outcomes) >= min(budget.trials, len(feasible)):
            self._last_finalists = study.ranking()[:FINALISTS]
            return stored, False

        warm_starts = [*self._nearest([*rows, *self._known], shape)[:WARM_ROWS], *self._last_finalists]
        sampler = Sampler(feasible, budget.seed, [c for c in warm_starts if c not in study.outcomes])
        for candidate, outcome in study.outcomes.items():
            sampler.learn(candidate, outcome)
        run_trials(
            self._space, shape, study, sampler, budget.trials, judge.builder, judge.worker, budget.deadline, judge.say
        )

        self._last_finalists = study.ranking()[:FINALISTS]
        neighbours = self._nearest([row for row in rows if op.key(row.shape) == op.key(shape)], shape)
        incumbents = [c for c in neighbours[:3] if not isinstance(study.outcomes.get(c), Failure)]
        lowest = lowest_served(op, shape, [*planned, *(row.shape for row in rows if not row.edge)])
        row = judge.decide(shape, lowest, [*incumbents, *self._space.vendors()], self._last_finalists)
        if row is None:
            raise UserError(
                f"no candidate for {op.name} at {describe(shape)} passed, for the reasons above. "
                "Correct the template, or leave out --space to search the built-in variants."
            )
        row = replace(row, study=study.name, extra=stored.extra if stored else {})
        self._results.update(op, *self._host, lambda rows: with_searched_row(op, rows, row))
        return row, True

    def _nearest(self, rows: Sequence[Result], shape: Shape) -> list[Candidate]:
        """The rows' kernels that are still searched, those of the most similar shapes first."""

        def distance(row: Result) -> float:
            pairs = ((row.shape[name], size) for name, size in shape.items())
            return sum(abs(math.log2(a / b)) if isinstance(a, int) else 0.1 * (a != b) for a, b in pairs)

        found = (self._space.searchable(row.variant, row.config) for row in sorted(rows, key=distance))
        return list(dict.fromkeys(filter(None, found)))
