"""Turns tables into what dispatch reads. It needs no compiler, so `show` can use it too."""

import contextlib
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ..errors import UserError
from ..ops.layer_step.steps import ABSORB_UP_TO, SWITCH
from ..ops.mla_decode.lengths import UNBOUNDED
from ..runtime.layer.rows import DecodeRow, LayerRows, SwitchRow, rows_on
from ..runtime.selection import GONE, Catalog, Choice, Found, Gpu, Group, Row, Series, select
from ..runtime.signature import MAX_POSITIONS, Shape, describe
from ..spaces.space import Candidate, Space
from .format import Result, Table
from .overlay import Layers, groups_of
from .row_kernels import RowKernel, RowKernels, Spaces, row_kernels

if TYPE_CHECKING:
    from ..codegen.builder import Builder


class Order(NamedTuple):
    """A kernel to build."""

    candidate: Candidate
    form: Shape
    arch: int


class Explanation(NamedTuple):
    """What a call runs, and why."""

    winner: Candidate
    kernels: RowKernels
    why: Sequence[str]
    row: Result | None = None
    is_own: bool = False
    warning: str | None = None


class Listing:
    """One operation's catalog, with the kernels that it names and the result behind each of its rows."""

    def __init__(
        self,
        space: Space,
        tables: Mapping[str, Table],
        archs: Iterable[int] = (),
        own: Mapping[str, Table] | None = None,
        builder: "Builder | None" = None,
    ) -> None:
        """`own` lie over `tables`. With a `builder`, it also finds the kernels that are gone only for the compiler."""
        self.space, self.layers, self._builder = space, Layers(tables, own or {}), builder
        self.orders: dict[str, Order] = {}
        self.layer_catalog: dict[Gpu, list[LayerRows]] = {}
        self._results: dict[tuple[object, ...], Result] = {}
        groups: tuple[dict[Gpu, list[Group]], ...] = {}, {}
        for is_own, slug, table in self.layers.each():
            if (gpu := table.gpu.as_gpu()) in groups[is_own]:
                raise UserError(f"two folders hold tables for {table.gpu.name}, one being {slug}. Choose with --gpu.")
            groups[is_own][gpu] = self._groups(table)
            self._results |= {(is_own, gpu, *space.op.order(row.shape)): row for row in table.rows}
        archs = sorted({*archs, *(gpu.arch for layer in groups for gpu in layer)})
        fallbacks = {arch: self._fallbacks(arch) for arch in archs}
        self.catalog = Catalog(groups[0], fallbacks, {arch: self._invariant(arch) for arch in fallbacks}, groups[1])

    def choose(self, shape: Shape, gpu: Gpu) -> Choice:
        """What the package would choose for contiguous tensors."""
        op = self.space.op

        def broken_constraint(kernel: str) -> str | None:
            candidate, form, _ = self.orders[kernel]
            return self.space.broken_constraint(candidate, shape, gpu) if form == op.form(shape) else describe(form)

        return select(self.catalog, op.signature, op.signature.dense_call(**shape), gpu, broken_constraint)

    def result(self, found: Found) -> Result:
        return self._results[found.is_own, found.card, *found.group.tuned_key.values(), *found.row.up_to.values()]

    def explain(self, shape: Shape, gpu: Gpu) -> Explanation:
        kernel, found, why, warning = self.choose(shape, gpu)
        candidate, row = self.orders[kernel].candidate, self.result(found) if found else None
        kernels = {self.space.op.name: RowKernel(self.space, candidate, shape)}
        return Explanation(candidate, kernels, why, row, bool(found and found.is_own), warning)

    def kernels(self, row: Result, gpu: Gpu) -> RowKernels:
        """Raises LookupError, with the reason, if one is gone.

        That includes knob values that have left the space and no longer compile. Any other failure is a fault.
        """
        kernels = row_kernels(self.space.op, row, self._spaces(), gpu)
        for space, candidate, shape in kernels.values():
            if self._builder and not space.variants[candidate.variant].lists(candidate.config):
                forms = shape, *space.heirs(candidate, shape)
                if any(self._builder.compile_error(space, candidate, form, gpu.arch) for form in forms):
                    raise LookupError(f"{candidate} is outside its search space, and does not compile")
        return kernels

    def _spaces(self) -> Spaces:
        return {self.space.op.name: self.space}

    def _groups(self, table: Table) -> list[Group]:
        return groups_of(self.space.op, table, self._kernel_name)

    def _kernel_name(self, row: Result, shape: Shape, gpu: Gpu) -> str:
        try:
            [kernel] = self.kernels(row, gpu).values()
        except LookupError:
            return GONE
        is_served = shape == row.shape or shape in self.space.heirs(kernel.candidate, row.shape)
        return self.order(kernel.candidate, self.space.op.form(shape), gpu.arch) if is_served else GONE

    def _fallbacks(self, arch: int) -> list[Row]:
        return [
            Row(limits, self.order(candidate, form, arch))
            for form in self.space.op.forms
            for limits, candidate in self.space.limited_fallbacks_for(form, arch)
        ]

    def _invariant(self, arch: int) -> list[Series]:
        return [
            [Row(limits, self.order(candidate, form, arch)) for limits, candidate in series.kernels]
            for form in self.space.op.forms
            for series in self.space.invariant_for(form, arch)
        ]

    def order(self, candidate: Candidate, form: Shape, arch: int) -> str:
        """Adds a kernel to the package, and gives its name."""
        name = f"sm_{arch}/{self.space.op.name}/" + ".".join(map(str, [candidate, *form.values()]))
        self.orders[name] = Order(candidate, form, arch)
        return name


class LayerListing(Listing):
    """Its rows go into `layer_catalog`, and it orders their kernels from `steps`. A row that lacks one is left out."""

    def __init__(self, space: Space, layers: Layers, steps: Mapping[str, Listing], builder: "Builder | None") -> None:
        super().__init__(space, layers.shipped, (), layers.own, builder)
        self._steps, self._origins = steps, dict[int, tuple[Result, bool, Gpu]]()  # by the id of a listed row
        for is_own, _, table in layers.each():
            gpu, models = table.gpu.as_gpu(), itertools.groupby(table.rows, lambda row: space.op.key(row.shape))
            listed = [self._model(key, rows, is_own, gpu) for key, rows in models]
            self.layer_catalog[gpu] = [*listed, *self.layer_catalog.get(gpu, ())]

    def explain(self, shape: Shape, gpu: Gpu) -> Explanation:
        op = self.space.op
        rows, sizes = rows_on(self.layer_catalog, op.key(shape), gpu), op.sizes(shape)
        decode, switch = rows.decode_row(**sizes), rows.switch_row(shape["kv_len"]) if shape["q_len"] > 1 else None
        why = [] if decode else [f"no decode row serves {describe(sizes)}, so the layer runs its usual steps"]
        if not (found := decode or switch):
            return Explanation(Candidate("untuned", ()), {}, why)
        row, is_own, card = self._origins[id(found)]
        kernels, verb = self.kernels(row, card), "rounds up to" if decode else "takes its form from"
        why.append(f"{describe(sizes)} {verb} the row {describe(op.sizes(row.shape))} of {card.name}")
        why += [f"its step {step} runs {one.space.op.name} {one.candidate}" for step, one in kernels.items()]
        return Explanation(row.winner, kernels, why, row, is_own)

    def _spaces(self) -> Spaces:
        return {name: listing.space for name, listing in self._steps.items()}

    def _groups(self, table: Table) -> list[Group]:
        return []

    def _model(self, key: Shape, results: Iterable[Result], is_own: bool, gpu: Gpu) -> LayerRows:
        rows = []
        for result in results:
            with contextlib.suppress(LookupError):
                rows.append(self._listed(result, gpu))
                self._origins[id(rows[-1])] = result, is_own, gpu
        decode, switches = [r for r in rows if isinstance(r, DecodeRow)], [r for r in rows if isinstance(r, SwitchRow)]
        return LayerRows(key, decode, switches, is_own)

    def _listed(self, row: Result, gpu: Gpu) -> DecodeRow | SwitchRow:
        q_len, batch, kv_len = self.space.op.sizes(row.shape).values()
        names = {
            step: self._steps[space.op.name].order(candidate, space.op.form(shape), gpu.arch)
            for step, (space, candidate, shape) in self.kernels(row, gpu).items()
        }
        if row.variant == SWITCH:
            return SwitchRow(kv_len, row.config[ABSORB_UP_TO])
        # An unbounded row was timed on lengths of every kind.
        return DecodeRow(q_len, batch, MAX_POSITIONS if kv_len >= UNBOUNDED else kv_len, names)


def package_listings(
    parts: Sequence[tuple[Space, Layers]], archs: Iterable[int] = (), builder: "Builder | None" = None
) -> list[Listing]:
    """One for each part. Every operation gets fallbacks for any card that one of them has a table for."""
    archs = {*archs, *(table.gpu.arch for _, layers in parts for *_, table in layers.each())}
    plain = {s.op.name: Listing(s, layers.shipped, archs, layers.own, builder) for s, layers in parts if s.variants}
    return [plain.get(space.op.name) or LayerListing(space, layers, plain, builder) for space, layers in parts]
