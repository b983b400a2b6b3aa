"""Turns tables into what dispatch reads. It needs no compiler, so `show` can use it too."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ..errors import UserError
from ..ops import Use
from ..runtime.selection import GONE, Catalog, Choice, Found, Gpu, Group, Row, Series, select
from ..runtime.signature import Shape, describe
from ..spaces.space import Candidate, Space
from .format import Result, Table
from .overlay import Layers, groups_of

if TYPE_CHECKING:
    from ..codegen.builder import Builder


class Order(NamedTuple):
    """A kernel to build."""

    candidate: Candidate
    form: Shape
    arch: int


class Listing:
    """One operation's catalog, with the kernels that it names and the result behind each of its rows.

    The whole layer's rows name several kernels each, so `layer_catalog` reads those, and its listing is empty.
    """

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
        self._results: dict[tuple[object, ...], Result] = {}
        groups: tuple[dict[Gpu, list[Group]], ...] = {}, {}
        for is_own, slug, table in self.layers.each():
            if (gpu := table.gpu.as_gpu()) in groups[is_own]:
                raise UserError(f"two folders hold tables for {table.gpu.name}, one being {slug}. Choose with --gpu.")
            groups[is_own][gpu] = [] if space.op.use is Use.LAYER else groups_of(space.op, table, self._kernel_name)
            self._results |= {(is_own, gpu, *space.op.order(row.shape)): row for row in table.rows}
        fallbacks = {
            arch: [self.order(one, form, arch) for form in space.op.forms for one in space.fallbacks_for(form, arch)]
            for arch in sorted({*archs, *(gpu.arch for layer in groups for gpu in layer)})
        }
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

    def candidate(self, row: Result, gpu: Gpu) -> Candidate:
        """Raises LookupError, with the reason, if the row's kernel is gone."""
        candidate = self.space.candidate(row.variant, row.config)
        if broken := self.space.broken_constraint(candidate, row.shape, gpu):
            raise LookupError(f"{candidate} breaks its constraint {broken}")
        self.require_buildable(candidate, row.shape, gpu.arch)
        return candidate

    def require_buildable(self, candidate: Candidate, shape: Shape, arch: int) -> None:
        """Raises LookupError if knob values have left the space and no longer compile. Any other failure is a fault."""
        if self._builder and not self.space.variants[candidate.variant].lists(candidate.config):
            forms = shape, *self.space.op.heirs(shape)
            if any(self._builder.compile_error(self.space, candidate, form, arch) for form in forms):
                raise LookupError(f"{candidate} is outside its search space, and does not compile")

    def _kernel_name(self, row: Result, shape: Shape, gpu: Gpu) -> str:
        try:
            return self.order(self.candidate(row, gpu), self.space.op.form(shape), gpu.arch)
        except LookupError:
            return GONE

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


def package_listings(parts: Sequence[tuple[Space, Layers]], archs: Iterable[int], builder: "Builder") -> list[Listing]:
    """Every operation gets fallbacks for any card that one of them has a table for."""
    archs = {*archs, *(table.gpu.arch for _, layers in parts for *_, table in layers.each())}
    return [Listing(space, layers.shipped, archs, layers.own, builder) for space, layers in parts]
