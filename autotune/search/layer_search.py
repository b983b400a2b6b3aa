"""Tunes the whole layer. The best kernel alone is not always the best in company, so each step's are tried in there."""

import bisect
import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from ..errors import UserError
from ..files import digest
from ..measure.layer_judge import LayerJudge
from ..measure.reports import Failure, LayerRace, TooLarge
from ..ops.layer_step import OPERATION
from ..ops.layer_step.steps import step_shapes
from ..runtime.layer.signature import FUSES, STEPS
from ..runtime.signature import Shape, describe
from ..spaces.space import Candidate, Space
from ..tables.arrangements import ABSORB_UP_TO, SWITCH, Arrangement, arrangement_of, variant_of, without_replaced
from ..tables.format import Result, StepKernel, slug
from ..tables.store import Results
from .claims import Task, Team
from .edge_rows import with_searched_row
from .playoff import HOLDERS_MARGIN, LEAST_MARGIN
from .study import study_name, trial_count
from .trials import check_time
from .tuner import Budget, Place, Tally, Tuner

# The layer tries the best of each variant that is close by itself, since variants overlap their neighbours differently.
BEST, MOST_BEHIND = 3, 1.2
# A fused step meets the separate ones at their best. The two large products then get a turn in their new company.
TURNS = (*STEPS, "o", "qkv_a")
SWITCH_SIZES = (1, 8, 16, 32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 512, 768, 1024)


class LayerTuner:
    """It needs the rows of the layer's operations, so it comes after them."""

    def __init__(
        self, judge: LayerJudge, team: Team, results: Results, budget: Budget, shapes: Sequence[Shape],
        known: Sequence[Result], tuner_of: Callable[[Space], Tuner], say: Callable[[str], None],
    ) -> None:  # fmt: skip
        """`known` are rows from any card or folder."""
        self._judge, self._team, self._results, self._budget = judge, team, results, budget
        self._shapes, self._known, self._tuner_of, self._say = shapes, known, tuner_of, say
        self._decided: list[Result] = []
        self._faults: dict[tuple[str, str, Candidate], Failure | None] = {}

    def place(self, shape: Shape) -> Place:
        return slug(self._judge.gpu), OPERATION.name, describe(shape)

    def rows(self) -> list[Result]:
        return self._decided

    def tasks(self, tally: Tally) -> Iterator[Task]:
        """They raise OutOfTime at the deadline."""
        return (functools.partial(self._settle, shape, tally) for shape in self._shapes)

    def _settle(self, shape: Shape, tally: Tally) -> bool:
        check_time(self._budget.deadline)
        judge, start = self._judge, time.monotonic()
        names = (study_name(judge.space(shape, step), shape, *judge.worker.host) for step in STEPS)
        name = f"{slug(judge.gpu)}.{OPERATION.name}.{digest(*names, *judge.usual_kernels(shape))}"
        study = f"{name}.trials{self._budget.trials}"
        # The rows of one batch share the searches of their products, so one worker has them at a time.
        with self._team.claim(f"{slug(judge.gpu)}.{describe({**shape, 'kv_len': 0})}") as is_ours:
            if not is_ours:
                return False
            rows = self._results.table(OPERATION, judge.gpu).rows
            row = None if self._budget.redo else next((row for row in rows if row.shape == shape), None)
            if is_new := not row or not row.study.startswith(name) or trial_count(row.study) < self._budget.trials:
                try:
                    row = replace(
                        self._decode(shape, row) if shape["q_len"] == 1 else self._switch(shape, row), study=study
                    )
                except TooLarge as error:
                    tally.skipped[self.place(shape)] = str(error)
                    self._say(f"Skipped: {error}")
                    return True
                self._store(row)
                tally.seconds.append(time.monotonic() - start)
        assert row
        self._decided.append(row)
        figures = f"{row.time_us:.2f} us, {OPERATION.baseline} {row.baseline_us:.2f}, {row.variant}"
        if row.variant == SWITCH:
            figures = f"absorbed up to {row.config[ABSORB_UP_TO]} new tokens"
        progress = f"[{len(self._decided)}/{len(self._shapes)}]"
        self._say(f"{progress} {OPERATION.name} {describe(shape)}: {figures}{'' if is_new else ' (already tuned)'}")
        return True

    def _store(self, new: Result) -> None:
        host, redo = self._judge.worker.host, self._budget.redo
        self._results.update(OPERATION, *host, lambda rows: with_searched_row(OPERATION, rows, new, redo))

    def _decode(self, shape: Shape, stored: Result | None) -> Result:
        """Each step in turn takes the kernel under which the chained layer is fastest.

        That misses two kernels that pay only together, so the known rows of the shape then challenge it whole.
        """
        best: Arrangement = {}
        for step in TURNS:
            if step in without_replaced({**best, step: Candidate("", ())}):
                rivals = [without_replaced({**best, step: one}) for one in self._candidates(shape, step)]
                best = self._fastest(shape, best, rivals, LEAST_MARGIN)
        best = self._fastest(shape, best, self._lent(shape), LEAST_MARGIN)
        if (holder := self._holder(shape, stored)) is not None:
            best = self._fastest(shape, holder, [best], HOLDERS_MARGIN)
        steps = {step: StepKernel(candidate.variant, candidate.config) for step, candidate in best.items()}
        row = Result(dict(shape), variant_of(best), "cuda", {}, 0, 0, 0, steps=steps or None)
        return self._judge.with_times(row, best, _required(self._judge.race_steps(shape, [best]), shape))

    def _candidates(self, shape: Shape, step: str) -> list[Candidate]:
        """What a fused kernel gains shows only in the layer, so it has no search of its own."""
        judge, own = self._judge, step_shapes(shape)[step]
        space = judge.space(shape, step)
        candidates = space.offered(own, judge.gpu)
        if step not in FUSES:
            return _leaders(self._tuner_of(space).times(own)) if candidates else []
        for candidate in candidates:
            judge.builder.build(space, candidate, own, judge.gpu.arch)
        return candidates

    def _lent(self, shape: Shape) -> list[Arrangement]:
        """What the known rows of the shape hold, each once, unless a kernel is not being searched."""
        lent: list[Arrangement] = []
        for one in (self._arrangement(row) for row in self._known if row.shape == shape):
            if not one or one in lent:
                continue
            if all(self._judge.space(shape, step).searchable(c.variant, c.config) for step, c in one.items()):
                lent.append(one)
        return lent

    def _fastest(self, shape: Shape, holder: Arrangement, rivals: Sequence[Arrangement], margin: float) -> Arrangement:
        """A rival must be right, and faster by `margin`."""
        check_time(self._budget.deadline)
        field = [holder, *(one for one in rivals if one != holder and self._is_right(shape, one))]
        if len(field) == 1:
            return holder
        if isinstance(answer := self._judge.race_steps(shape, field), Failure):
            alone = [self._judge.race_steps(shape, [one]) for one in field[1:]]
            self._say(f"  a kernel is out at {describe(shape)}: {answer.reason}")
            field[1:] = [one for one, own in zip(field[1:], alone, strict=True) if not isinstance(own, Failure)]
            answer = self._judge.race_steps(shape, field)
        times = [timing.chained_us or timing.time_us for timing in _required(answer, shape).race.kernels]
        return holder if times[0] <= min(times) * (1 + margin) else field[times.index(min(times))]

    def _is_right(self, shape: Shape, arrangement: Arrangement) -> bool:
        keys = [(step, describe(step_shapes(shape)[step]), candidate) for step, candidate in arrangement.items()]
        for step, sizes, candidate in (key for key in keys if key not in self._faults):
            fault = self._faults[step, sizes, candidate] = self._judge.fault(shape, step, candidate)
            if fault:
                self._say(f"  {candidate} is out at {sizes}: {fault.reason}")
        return not any(self._faults[key] for key in keys)

    def _holder(self, shape: Shape, stored: Result | None) -> Arrangement | None:
        """As for an operation, a longer search starts with no favourite."""
        if not stored or trial_count(stored.study) < self._budget.trials:
            return None
        held = self._arrangement(stored)
        return held if held is not None and self._is_right(shape, held) else None

    def _arrangement(self, row: Result) -> Arrangement | None:
        """None if this card or these spaces cannot build it."""
        try:
            return arrangement_of(row, self._judge.spaces, self._judge.gpu)
        except LookupError:
            return None

    def _switch(self, shape: Shape, stored: Result | None) -> Result:
        """Bisects for the most new tokens at which the absorbed form is the faster. A stored limit wins near ties."""
        held = stored.config.get(ABSORB_UP_TO) if stored else None

        @functools.cache
        def race(q_len: int) -> LayerRace:
            check_time(self._budget.deadline)
            return _required(self._judge.race_forms({**shape, "q_len": q_len}), shape)

        def loses(q_len: int) -> bool:
            [absorbed], expanded, _ = race(q_len).race
            favour = 0 if held is None else HOLDERS_MARGIN if q_len <= held else -HOLDERS_MARGIN
            return absorbed.time_us > expanded.time_us * (1 + favour)

        q_len = SWITCH_SIZES[bisect.bisect_left(SWITCH_SIZES, True, lo=1, key=loses) - 1]
        row = Result(dict(shape), SWITCH, "cuda", {ABSORB_UP_TO: q_len}, 0, 0, 0)
        return self._judge.with_times(row, {}, race(q_len))


def _leaders(times: Mapping[Candidate, float]) -> list[Candidate]:
    close = [one for one in sorted(times, key=times.__getitem__) if times[one] <= MOST_BEHIND * min(times.values())]
    variants = dict.fromkeys(one.variant for one in close)
    return [one for name in variants for one in [one for one in close if one.variant == name][:BEST]]


def _required(answer: LayerRace | Failure, shape: Shape) -> LayerRace:
    if isinstance(answer, Failure):
        raise UserError(
            f"the layer fails at {describe(shape)}: {answer.reason}. Run `tilefit check` on the rows of its operations."
        )
    return answer
