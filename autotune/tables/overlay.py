"""A user's tables over the shipped ones. `runtime/selection.py` has the rule that picks between their rows."""

import filecmp
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from typing import NamedTuple

from ..errors import UserError, choices
from ..ops import Operation
from ..runtime.selection import Catalog, Gpu, Group, Row, rows_serving
from ..runtime.signature import Shape, describe
from .format import Result, Table
from .searched import owner_of_each
from .store import DEFAULT, Results


class Layers(NamedTuple):
    """One operation's tables, by slug."""

    shipped: Mapping[str, Table]
    own: Mapping[str, Table]

    def each(self) -> Iterator[tuple[bool, str, Table]]:
        """Whether a table is the user's own, its slug, and the table. The shipped ones come first."""
        return ((layer == 1, slug, table) for layer, tables in enumerate(self) for slug, table in tables.items())

    def for_chip(self, gpu: Gpu) -> "Layers":
        """The tables that could serve that card."""
        return Layers(*({slug: t for slug, t in one.items() if t.gpu.as_gpu().chip == gpu.chip} for one in self))

    def mapped(self, change: Callable[[Table], Table]) -> "Layers":
        return Layers(*({slug: change(table) for slug, table in tables.items()} for tables in self))


@dataclass(frozen=True)
class Overlay:
    own: Results
    shipped: Results = field(default_factory=Results.of_tilefit)

    @classmethod
    def to_read(cls, named: str | PathLike[str] | None) -> "Overlay":
        return cls(Results(DEFAULT) if named is None else Results.named(named))

    def cards(self) -> set[str]:
        return self.own.cards() | self.shipped.cards()

    def layers(self, op: Operation, slugs: Sequence[str] | None = None) -> Layers:
        """`slugs` narrows them. A mere copy of a shipped table, as a checkout has, is not the user's."""
        for name in set(slugs) - self.cards() if slugs else ():
            raise UserError(f"there are no tables for the GPU {name!r}. {choices(name, self.cards())}")
        shipped = self.shipped.paths(op)
        copies = [
            slug
            for slug, path in self.own.paths(op).items()
            if slug in shipped and filecmp.cmp(path, shipped[slug], shallow=False)
        ]
        wanted = set(slugs or self.cards())
        return Layers(self.shipped.tables(op, wanted), self.own.tables(op, wanted.difference(copies)))


def _donors(op: Operation, tuned: Sequence[Shape]) -> dict[str, Shape]:
    """For each key that has rows, the one tuned key that gives them: itself, or else the most similar form."""
    donors: dict[str, Shape] = {}
    for key in {describe(key): key for key in tuned}.values():
        for heir in (key, *op.heirs(key)):
            rivals = donors.get(describe(heir), key), key
            donors[describe(heir)] = max(rivals, key=lambda donor: len(donor.items() & heir.items()))
    return donors


def groups_of(op: Operation, table: Table, kernel_name: Callable[[Result, Shape, Gpu], str]) -> list[Group]:
    """A table as dispatch reads it. `kernel_name` is given a row, and its shape in each form that it serves."""
    groups: dict[str, Group] = {}
    donors = _donors(op, [op.key(result.shape) for result in table.rows])
    for result, owner in zip(table.rows, owner_of_each(op, table.rows), strict=True):
        tuned = op.key(result.shape)
        within = None if owner is result else op.sizes(owner.shape)
        heirs = [heir for heir in op.heirs(result.shape) if donors[describe(op.key(heir))] == tuned]
        for shape in (result.shape, *heirs):
            key, row = op.key(shape), Row(op.sizes(shape), kernel_name(result, shape, table.gpu.as_gpu()), within)
            _, rows, heads, donor = groups.get(describe(key), Group(key, [], donor=None if key == tuned else tuned))
            groups[describe(key)] = Group(key, [*rows, row], max(heads, shape.get("heads", 0)), donor)
    return list(groups.values())


class Merged(NamedTuple):
    """One card's rows from both layers."""

    slug: str
    table: Table
    own: Sequence[Result]  # those of them that are the user's


def merged(op: Operation, layers: Layers) -> list[Merged]:
    """For a reader. A row is left out where one of the other layer serves its own shape."""
    catalog = Catalog({}, {})
    if all(layers):
        shipped, own = ({t.gpu.as_gpu(): groups_of(op, t, lambda *_: "any") for t in one.values()} for one in layers)
        catalog = Catalog(shipped, {}, own=own)

    def serves(row: Result, gpu: Gpu, is_own: bool) -> bool:
        found = rows_serving(catalog, op.signature, op.signature.dense_call(**row.shape), gpu)
        return not found or found[0].is_own == is_own

    cards: dict[tuple[str, Gpu], Merged] = {}
    for is_own, slug, table in layers.each():
        gpu = table.gpu.as_gpu()
        kept = [row for row in table.rows if serves(row, gpu, is_own)]
        beneath = cards[slug, gpu].table.rows if (slug, gpu) in cards else []
        rows = sorted([*beneath, *kept], key=lambda row: op.order(row.shape))
        cards[slug, gpu] = Merged(slug, replace(table, rows=rows), kept if is_own else [])
    return [cards[card] for card in sorted(cards)]
