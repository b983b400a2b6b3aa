"""The parent's side of measuring the whole layer, for `tune` and `check` alike."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..codegen.builder import Builder
from ..codegen.recipe import CompileError
from ..ops.layer_step import OPERATION
from ..ops.layer_step.steps import RUNS, SWITCH, deployment_of, step_shapes
from ..runtime.formats import MLA
from ..runtime.layer.dense import usual_fusions
from ..runtime.layer.signature import FUSES, operation_of
from ..runtime.selection import GONE, Catalog, NotTunedError, Row, Tables
from ..runtime.signature import Shape
from ..spaces.space import Space
from ..tables.catalog import Listing
from ..tables.format import Result
from ..tables.narrowing import narrowed
from ..tables.overlay import Overlay
from ..tables.row_kernels import RowKernel, RowKernels, Spaces, row_kernels, timed_shape
from ..tables.rows import build_row, measured
from ..tables.store import Results
from .reports import Failure, LayerRace, Probe, TooLarge
from .worker import Worker


class LayerJudge:
    """What a row leaves open runs as `results` would serve it."""

    def __init__(self, spaces: Spaces, results: Results, builder: Builder, worker: Worker) -> None:
        self.spaces, self._builder, self._worker, self.gpu = spaces, builder, worker, worker.host.gpu
        self._overlay, self._listing = Overlay(results), functools.cache(self._list)

    def space(self, shape: Shape, step: str) -> Space:
        return self.spaces[operation_of(step, shape["weights"])]

    def fault(self, shape: Shape, step: str, kernel: RowKernel) -> Failure | None:
        """Puts one step's kernel through the gate of its operation: at the row's sizes, and at smaller ones."""
        space, candidate, top = kernel
        try:
            folder = self._builder.build(*kernel, self.gpu.arch).result().folder
        except CompileError as error:
            return Failure(f"does not compile: {error}")
        batches, form = (1, shape["batch"] // 2 + 1), space.op.form(top)
        fewer = [{**step_shapes({**shape, "batch": batch})[step], **form} for batch in batches]
        if step in FUSES:  # the rows and the sequences need not be as many
            fewer += [{**top, "tokens": 1}, {**fewer[0], "tokens": top["tokens"]}]
        probes = [Probe(folder, one) for one in (top, *fewer) if not space.broken_constraint(candidate, one, self.gpu)]
        verdict = self._worker.verify_apart(space.op.name, probes)
        return verdict if isinstance(verdict, Failure) else None

    def race(
        self, shape: Shape, field: Sequence[RowKernels], baseline: str = "absorbed", *, in_company: bool = False
    ) -> LayerRace | Failure:
        """The absorbed form on each of `field`, beside the unfused layer in the form `baseline`."""
        arch, key = self.gpu.arch, OPERATION.key(shape).items()
        try:
            catalogs = {name: self._built(self._listing(name, *key)) for name in RUNS}
        except CompileError as error:
            return Failure(f"a fallback does not compile: {error}")
        folders = [{step: self._builder.build(*one[step], arch).result().folder for step in one} for one in field]
        if (answer := self._worker.race_layer(shape, catalogs, folders, baseline, in_company)) is None:
            raise TooLarge(OPERATION.name, shape)
        return answer

    def measure(self, row: Result) -> Result | Failure:
        """`row` with new times."""
        kernels = row_kernels(OPERATION, row, self.spaces, self.gpu)
        answer = self.race(timed_shape(row), [kernels], "expanded" if row.variant == SWITCH else "absorbed")
        if isinstance(answer, Failure):
            return answer
        builds = build_row(self._builder, OPERATION, kernels, self.gpu.arch)
        return measured(row, [build.result() for build in builds], answer.race, 0, answer.errors[0])

    def measurements(self, row: Result) -> Iterator[Result | Failure]:
        for step, kernel in row_kernels(OPERATION, row, self.spaces, self.gpu).items():
            if fault := self.fault(row.shape, step, kernel):
                yield Failure(f"its step {step} is {fault.reason}")
                return
        while True:
            yield self.measure(row)

    def usual_kernels(self, shape: Shape) -> list[str]:
        """What the separate steps run where a row leaves them open."""
        key = OPERATION.key(shape).items()
        separate = ((self.space(shape, step), own) for step, own in step_shapes(shape).items() if step not in FUSES)
        return [self._listing(space.op.name, *key).choose(own, self.gpu).kernel for space, own in separate]

    def usual_fusions(self, shape: Shape) -> RowKernels:
        """What a call runs where there is no row."""
        found, shapes, key = {}, step_shapes(shape), OPERATION.key(shape).items()
        values = shape["heads"] * shape["value"] * shape["batch"] * shape["q_len"]
        for step in (one.name for one in usual_fusions(shape["n"] - MLA.width, values)):
            space, own = self.space(shape, step), shapes[step]
            with contextlib.suppress(NotTunedError):
                found[step] = RowKernel(space, self._listing(space.op.name, *key).explain(own, self.gpu).winner, own)
        return found

    def _list(self, name: str, *key: tuple[str, int | str]) -> Listing:
        """This card's rows of one operation, for one model. No call here is batch-invariant."""
        space = replace(self.spaces[name], invariant=())
        narrow = functools.partial(narrowed, space.op, wanted=[deployment_of(dict(key))])
        shipped, own = self._overlay.layers(space.op).for_chip(self.gpu).mapped(narrow)
        return Listing(space, shipped, [self.gpu.arch], own, self._builder)

    def _built(self, listing: Listing) -> Catalog:
        """Its catalog, with each kernel named by its folder in the cache. `check` reports a broken row elsewhere."""
        builds = {name: self._builder.build(listing.space, *order) for name, order in listing.orders.items()}

        def built(row: Row) -> Row:
            is_gone = row.kernel == GONE or isinstance(builds[row.kernel].exception(), CompileError)
            return row._replace(kernel=GONE if is_gone else str(builds[row.kernel].result().folder))

        def tables(cards: Tables) -> Tables:
            return {gpu: [group._replace(rows=list(map(built, group.rows))) for group in cards[gpu]] for gpu in cards}

        catalog, arch = listing.catalog, self.gpu.arch
        fallbacks = [row._replace(kernel=str(builds[row.kernel].result().folder)) for row in catalog.fallbacks[arch]]
        return Catalog(tables(catalog.tables), {arch: fallbacks}, own=tables(catalog.own))
