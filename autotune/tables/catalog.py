"""Turns tables into what dispatch reads. Nothing is compiled here, so `show` can use it too."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ..errors import UserError
from ..ops import Operation, Use
from ..runtime.selection import Catalog, Choice, Gpu, Group, Row, Series, select
from ..runtime.signature import Shape, describe
from ..spaces.space import Candidate, Space
from .format import Result, Table


class Order(NamedTuple):
    """A kernel to build."""

    candidate: Candidate
    form: Shape
    arch: int


def _donors(op: Operation, tuned: Sequence[Shape]) -> dict[str, Shape]:
    """For each key that has rows, the one tuned key that gives them: itself, or else the most similar form."""
    donors: dict[str, Shape] = {}
    for key in {describe(key): key for key in tuned}.values():
        for heir in (key, *op.heirs(key)):
            rivals = donors.get(describe(heir), key), key
            donors[describe(heir)] = max(rivals, key=lambda donor: len(donor.items() & heir.items()))
    return donors


class Listing:
    """One operation's catalog, with the kernels that it names and the result behind each of its rows.

    The whole layer's rows name several kernels each, so `layer_catalog` reads those, and its listing is empty.
    """

    def __init__(self, space: Space, tables: Mapping[str, Table], archs: Iterable[int] = ()) -> None:
        self.space, self.tables = space, tables
        self.orders: dict[str, Order] = {}
        self._results: dict[tuple[Gpu, str, str], Result] = {}
        groups: dict[Gpu, list[Group]] = {}
        for slug, table in tables.items():
            if table.gpu.as_gpu() in groups:
                raise UserError(f"two folders hold tables for {table.gpu.name}, one being {slug}. Choose with --gpu.")
            groups[table.gpu.as_gpu()] = [] if space.op.use is Use.LAYER else self._groups(slug, table)
        fallbacks = {
            arch: [self.order(candidate, form, arch) for form in space.op.forms for candidate in space.fallbacks]
            for arch in sorted({*archs, *(gpu.arch for gpu in groups)})
        }
        self.catalog = Catalog(groups, fallbacks, {arch: self._invariant(arch) for arch in fallbacks})

    def choose(self, shape: Shape, gpu: Gpu) -> Choice:
        """What the package would choose for contiguous tensors."""
        op = self.space.op

        def broken_constraint(kernel: str) -> str | None:
            candidate, form, _ = self.orders[kernel]
            return self.space.broken_constraint(candidate, shape, gpu) if form == op.form(shape) else describe(form)

        return select(self.catalog, op.signature, op.signature.dense_call(**shape), gpu, broken_constraint)

    def result(self, gpu: Gpu, key: Shape, row: Row) -> Result:
        """`key` may be one that borrows its rows."""
        places = (
            (gpu, describe(serving), describe(row.up_to)) for serving in self.space.op.signature.serving_keys(key)
        )
        return next(self._results[place] for place in places if place in self._results)

    def _groups(self, slug: str, table: Table) -> list[Group]:
        op, gpu = self.space.op, table.gpu.as_gpu()
        groups: dict[str, Group] = {}
        donors = _donors(op, [op.key(result.shape) for result in table.rows])
        for result in table.rows:
            try:
                candidate = self.space.candidate(result.variant, result.config)
            except LookupError as error:
                raise UserError(
                    f"{slug}/{op.name}.json, {describe(result.shape)}: {error}. Or tune it again."
                ) from None
            heirs = [heir for heir in op.heirs(result.shape) if donors[describe(op.key(heir))] == op.key(result.shape)]
            for shape in (result.shape, *heirs):
                key, row = op.key(shape), Row(op.sizes(shape), self.order(candidate, op.form(shape), gpu.arch))
                _, rows, heads = groups.get(describe(key), Group(key, []))
                groups[describe(key)] = Group(key, [*rows, row], max(heads, shape.get("heads", 0)))
                self._results[gpu, describe(key), describe(row.up_to)] = result
        return list(groups.values())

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


def package_listings(parts: Sequence[tuple[Space, Mapping[str, Table]]], archs: Iterable[int]) -> list[Listing]:
    """Every operation gets fallbacks for any card that one of them has a table for."""
    archs = {*archs, *(table.gpu.arch for _, tables in parts for table in tables.values())}
    return [Listing(space, tables, archs) for space, tables in parts]
