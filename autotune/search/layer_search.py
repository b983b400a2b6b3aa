"""Tunes the whole layer. The best kernel alone is not always the best in company, so each step's are tried in there."""

import bisect
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from ..errors import UserError
from ..files import digest
from ..measure.layer_judge import LayerJudge
from ..measure.reports import Failure
from ..ops.layer_step import asks_for_switch
from ..ops.layer_step.steps import ABSORB_UP_TO, SWITCH, step_shapes, variant_of, without_replaced
from ..runtime.layer.signature import FUSES, STEPS, WHOLE
from ..runtime.signature import Shape, describe
from ..spaces.space import Candidate, Space
from ..tables.format import Result, StepKernel, slug
from ..tables.row_kernels import RowKernel, RowKernels, row_kernels
from .playoff import HOLDERS_MARGIN, LEAST_MARGIN
from .study import study_name, trial_count
from .trials import check_time
from .tuner import Search, Tuner

# The layer tries the best of each variant that is close by itself, since variants overlap their neighbours differently.
BEST, MOST_BEHIND = 3, 1.2
# A fused step meets the separate ones at their best. The two large products then get a turn in their new company.
TURNS = (*(step for step in STEPS if step != WHOLE), "o", "qkv_a")
HOPELESS = 0.15  # by which the one-launch step's first schedule is behind, where no other is tried
SWITCH_SIZES = (1, 8, 16, 32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 512, 768, 1024)

Answer = TypeVar("Answer")


class LayerTuner(Tuner):
    """It needs the rows of the layer's operations, so it comes after them."""

    def __init__(self, *arguments: Any, layer: LayerJudge, tuner_of: Callable[[Space], Tuner]) -> None:
        super().__init__(*arguments)
        self._layer, self._tuner_of = layer, tuner_of
        self._faults: dict[tuple[str, str, Candidate], Failure | None] = {}

    def _searches(self, shapes: Sequence[Shape]) -> Iterator[Search]:
        """No call is clamped to a row, so none waits for another."""
        for shape in shapes:
            # The rows of one batch share the searches of their products, so one worker has them at a time.
            shared = {**self._op.key(shape), **self._op.sizes(shape), "kv_len": 0}
            yield Search(shape, claim=f"{slug(self._host.gpu)}.{describe(shared)}")

    def _find_row(self, search: Search, is_early: bool) -> tuple[Result, bool]:
        shape, trials = search.shape, self._budget.trials
        names = (study_name(self._layer.space(shape, step), shape, *self._host) for step in STEPS)
        name = f"{slug(self._host.gpu)}.{self._op.name}.{digest(*names, *self._layer.usual_kernels(shape))}"
        stored = None if self._budget.redo else self._row_at(shape, self._stored())
        if stored and stored.study.startswith(name) and trial_count(stored.study) >= trials:
            return stored, False
        row = self._switch(shape, stored) if asks_for_switch(shape) else self._decode(shape, stored)
        return self._store(_required(self._layer.measure(row), shape), f"{name}.trials{trials}"), True

    def _decode(self, shape: Shape, stored: Result | None) -> Result:
        """Each step in turn takes the kernel under which the layer is fastest between a model's other kernels.

        That misses two kernels that pay only together, so it then meets the usual fusions and the shape's known rows.
        The step in one launch comes last.
        """
        best: RowKernels = {}
        for step in TURNS:
            if step in step_shapes(shape) and step in without_replaced(dict.fromkeys([*best, step])):
                rivals = [self._together(shape, {**best, step: kernel}) for kernel in self._on_trial(shape, step)]
                best = self._fastest(shape, best, rivals, LEAST_MARGIN)
        lent = (self._kernels(row) for row in self._known if self._op.order(row.shape) == self._op.order(shape))
        known = [one for one in (self._layer.usual_fusions(shape), *lent) if one and _is_searched(one)]
        best = self._fastest(shape, best, known, LEAST_MARGIN)
        best = self._fastest(shape, best, self._one_launch(shape, best), LEAST_MARGIN)
        # As for an operation, a longer search starts with no favourite.
        held = self._kernels(stored) if stored and trial_count(stored.study) >= self._budget.trials else None
        if held is not None and self._is_right(shape, held):
            best = self._fastest(shape, held, [best], HOLDERS_MARGIN)
        steps = {step: StepKernel(candidate.variant, candidate.config) for step, (_, candidate, _) in best.items()}
        return Result(dict(shape), variant_of(best), "cuda", {}, 0, 0, 0, steps=steps or None)

    def _one_launch(self, shape: Shape, chain: RowKernels) -> list[RowKernels]:
        """The best schedule, if any may beat `chain`. They are too many to race, so the knobs take turns."""
        space, own = self._layer.space(shape, WHOLE), step_shapes(shape).get(WHOLE)
        if not own or not (offered := space.offered(own, self._host.gpu)):
            return []
        best: RowKernels = {WHOLE: RowKernel(space, offered[0], own)}
        if not self._is_right(shape, best) or self._fastest(shape, best, [chain], HOPELESS) is chain:
            return []
        for knob in offered[0].config:
            others = best[WHOLE].candidate.config
            near = (one for one in offered if one.config == others | {knob: one.config[knob]})
            best = self._fastest(shape, best, [{WHOLE: RowKernel(space, one, own)} for one in near], LEAST_MARGIN)
        return [best]

    def _on_trial(self, shape: Shape, step: str) -> list[RowKernel]:
        """What a fused kernel gains shows only in the layer, so it has no search of its own."""
        space, own, gpu = self._layer.space(shape, step), step_shapes(shape)[step], self._host.gpu
        candidates = space.offered(own, gpu)
        if candidates and step not in FUSES:
            candidates = _leaders(self._tuner_of(space).times(own))
        for candidate in candidates:
            self._judge.builder.build(space, candidate, own, gpu.arch)
        return [RowKernel(space, candidate, own) for candidate in candidates]

    def _together(self, shape: Shape, kernels: RowKernels) -> RowKernels:
        """A projection keeps its kernel when a fused step quantises for it, if that has such a form."""
        kept = without_replaced(kernels)
        plain, shapes, gpu = step_shapes(shape), step_shapes(shape, kept), self._host.gpu
        return {
            step: RowKernel(space, candidate, shapes[step])
            for step, (space, candidate, _) in kept.items()
            if shapes[step] in (plain[step], *space.heirs(candidate, plain[step]))
            and not space.broken_constraint(candidate, shapes[step], gpu)
        }

    def _fastest(self, shape: Shape, holder: RowKernels, rivals: Sequence[RowKernels], margin: float) -> RowKernels:
        """A rival must be right, and faster by `margin`."""
        check_time(self._budget.deadline)
        field = [holder]
        for rival in rivals:
            if rival not in field and self._is_right(shape, rival):
                field.append(rival)
        if len(field) == 1:
            return holder
        race = functools.partial(self._layer.race, shape, in_company=True)
        if isinstance(answer := race(field), Failure):
            self._judge.say(f"  a kernel is out at {describe(shape)}: {answer.reason}")
            field[1:] = [one for one in field[1:] if not isinstance(race([one]), Failure)]
            answer = race(field)
        times = [timing.time_us for timing in _required(answer, shape).race.kernels]
        return holder if times[0] <= min(times) * (1 + margin) else field[times.index(min(times))]

    def _is_right(self, shape: Shape, kernels: RowKernels) -> bool:
        def fault(step: str, kernel: RowKernel) -> Failure | None:
            if (key := (step, describe(kernel.shape), kernel.candidate)) not in self._faults:
                self._faults[key] = found = self._layer.fault(shape, step, kernel)
                if found:
                    self._judge.report(kernel.candidate, kernel.shape, found)
            return self._faults[key]

        return not any(fault(step, kernel) for step, kernel in kernels.items())

    def _is_usable(self, row: Result) -> bool:
        return self._kernels(row) is not None

    def _kernels(self, row: Result) -> RowKernels | None:
        """None if this card or these spaces cannot build it."""
        try:
            return row_kernels(self._op, row, self._layer.spaces, self._host.gpu)
        except LookupError:
            return None

    def _switch(self, shape: Shape, stored: Result | None) -> Result:
        """Bisects for the most new tokens at which the absorbed form is the faster. A stored limit wins near ties."""
        held = stored.config.get(ABSORB_UP_TO) if stored else None

        def loses(q_len: int) -> bool:
            check_time(self._budget.deadline)
            answer = self._layer.race({**shape, "q_len": q_len}, [{}], "expanded")
            [absorbed], expanded, _ = _required(answer, shape).race
            favour = 0 if held is None else HOLDERS_MARGIN if q_len <= held else -HOLDERS_MARGIN
            return absorbed.time_us > expanded.time_us * (1 + favour)

        q_len = SWITCH_SIZES[bisect.bisect_left(SWITCH_SIZES, True, lo=1, key=loses) - 1]
        return Result(dict(shape), SWITCH, "cuda", {ABSORB_UP_TO: q_len}, 0, 0, 0)


def _is_searched(kernels: RowKernels) -> bool:
    return all(space.searchable(candidate.variant, candidate.config) for space, candidate, _ in kernels.values())


def _leaders(times: Mapping[Candidate, float]) -> list[Candidate]:
    close = [one for one in sorted(times, key=times.__getitem__) if times[one] <= MOST_BEHIND * min(times.values())]
    variants = dict.fromkeys(one.variant for one in close)
    return [one for name in variants for one in [one for one in close if one.variant == name][:BEST]]


def _required(answer: Answer | Failure, shape: Shape) -> Answer:
    if isinstance(answer, Failure):
        raise UserError(
            f"the layer fails at {describe(shape)}: {answer.reason}. Run `tilefit check` on the rows of its operations."
        )
    return answer
