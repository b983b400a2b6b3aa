"""The parent's side of measuring the whole layer, for `tune` and `check` alike."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ..check.static import check_static
from ..codegen.builder import Builder
from ..codegen.recipe import CompileError
from ..emit.cached import cached_package
from ..ops.layer_step import OPERATION
from ..ops.layer_step.steps import deployment_of, step_shapes
from ..runtime.layer.signature import FUSES, operation_of
from ..runtime.signature import Shape, describe
from ..spaces.space import Candidate, Space
from ..tables.arrangements import SWITCH, Arrangement, build_steps, timed_shape
from ..tables.catalog import Listing
from ..tables.format import Result, Table
from ..tables.narrowing import narrowed
from ..tables.overlay import Overlay
from ..tables.rows import measured
from ..tables.store import Results
from .reports import Failure, LayerRace, Probe, TooLarge
from .worker import Worker


class LayerJudge:
    """`spaces` are those of all the layer's operations. What a row leaves open runs as `results` would serve it."""

    def __init__(self, spaces: Mapping[str, Space], results: Results, builder: Builder, worker: Worker) -> None:
        self.spaces, self.builder, self.worker, self.gpu = spaces, builder, worker, worker.host.gpu
        self._overlay, self._package = Overlay(results), functools.cache(self._emit)
        self._listings = functools.cache(self._list)

    def space(self, shape: Shape, step: str) -> Space:
        return self.spaces[operation_of(step, shape["weights"])]

    def fault(self, shape: Shape, step: str, candidate: Candidate) -> Failure | None:
        """Puts one step's kernel through the gate of its operation: at the row's sizes, and at smaller ones."""
        space, top = self.space(shape, step), step_shapes(shape)[step]
        try:
            folder = self.builder.build(space, candidate, top, self.gpu.arch).result().folder
        except CompileError as error:
            return Failure(f"does not compile: {error}")
        fewer = [step_shapes({**shape, "batch": batch})[step] for batch in (1, shape["batch"] // 2 + 1)]
        if step in FUSES:  # the rows and the sequences need not be as many
            fewer += [{**top, "tokens": 1}, {**top, "batch": 1}]
        probes = [Probe(folder, one) for one in (top, *fewer) if not space.broken_constraint(candidate, one, self.gpu)]
        verdict = self.worker.verify_apart(space.op.name, probes)
        return verdict if isinstance(verdict, Failure) else None

    def race_steps(self, shape: Shape, arrangements: Sequence[Arrangement]) -> LayerRace | Failure:
        builds = [build_steps(self.builder, self.spaces, one, shape, self.gpu.arch) for one in arrangements]
        folders = [{step: build.result().folder for step, build in own.items()} for own in builds]
        return self._ask("race_steps", shape, folders)

    def race_forms(self, shape: Shape) -> LayerRace | Failure:
        return self._ask("race_forms", shape)

    def measure(self, row: Result, arrangement: Arrangement) -> Result | Failure:
        """`row` with new times."""
        shape = timed_shape(row)
        answer = self.race_forms(shape) if row.variant == SWITCH else self.race_steps(shape, [arrangement])
        return answer if isinstance(answer, Failure) else self.with_times(row, arrangement, answer)

    def with_times(self, row: Result, arrangement: Arrangement, answer: LayerRace) -> Result:
        """`answer` is a race of that arrangement alone."""
        builds = build_steps(self.builder, self.spaces, arrangement, row.shape, self.gpu.arch)
        return measured(row, [build.result() for build in builds.values()], answer.race, 0, answer.errors[0])

    def _ask(self, function: str, shape: Shape, *arguments: object) -> LayerRace | Failure:
        package = self._package(*OPERATION.key(shape).items())
        answer = self.worker.race_layer(function, shape, package, *arguments)
        if answer is None:
            raise TooLarge(f"{OPERATION.name} at {describe(shape)} does not fit in the GPU's free memory")
        return answer

    def usual_kernels(self, shape: Shape) -> list[str]:
        """What the separate steps run where a row leaves them open."""
        listings = self._listings(*OPERATION.key(shape).items())
        separate = {step: own for step, own in step_shapes(shape).items() if step not in FUSES}
        return [
            listings[self.space(shape, step).op.name].choose(own, self.gpu).kernel for step, own in separate.items()
        ]

    def _emit(self, *key: tuple[str, int | str]) -> Path:
        """Raises UserError if a fallback does not compile."""
        return cached_package(list(self._listings(*key).values()), self.builder, lambda _: None)

    def _list(self, *key: tuple[str, int | str]) -> dict[str, Listing]:
        """This card's rows for one model, and none of the layer's own. `check` reports a broken one elsewhere."""
        listings, model = {}, [deployment_of(dict(key))]

        def working(space: Space, whole: Table) -> Table:
            findings = check_static(space, narrowed(space.op, whole, model), self.builder)
            return replace(whole, rows=[one.row for one in findings if one.status != "broken"])

        for name, space in self.spaces.items():
            shipped, own = self._overlay.layers(space.op).for_chip(self.gpu).mapped(functools.partial(working, space))
            listings[name] = Listing(space, shipped, [self.gpu.arch], own)
        return listings
