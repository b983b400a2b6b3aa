"""A results folder. Writers take turns and replace a file at once, so no row is lost and no reader sees half a file."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path

from ..errors import UserError, choices
from ..files import locked, write_atomically
from ..ops import Operation, operation_names
from ..paths import SHIPPED_RESULTS
from ..runtime.selection import Gpu
from .format import FORMAT, Card, Result, Table, dump_table, read_table, slug

DEFAULT = Path("results")


@dataclass(frozen=True)
class Results:
    folder: Path
    shipped: bool = False  # standing in for a default folder that does not exist

    @classmethod
    def to_read(cls, named: str | PathLike[str] | None) -> "Results":
        if named is None:
            return cls(DEFAULT) if DEFAULT.exists() else cls(SHIPPED_RESULTS, shipped=True)
        if not Path(named).is_dir():
            raise UserError(f"{named} is not a folder. Name the one that `tilefit tune` wrote, or leave it out.")
        return cls(Path(named))

    def cards(self) -> set[str]:
        """The slugs that have a folder."""
        return {path.parent.name for path in self.folder.glob("*/*.json")}

    def tables(self, op: Operation, slugs: Sequence[str] | None = None) -> dict[str, Table]:
        """By slug. `slugs` narrows them, and must name cards that have a folder."""
        cards = self.cards()
        for name in set(slugs or ()) - cards:
            raise UserError(f"{self.folder} has no tables for the GPU {name!r}. {choices(name, cards)}")
        paths = sorted(self.folder.glob(f"*/{op.name}.json"))
        return {path.parent.name: read_table(path, op) for path in paths if not slugs or path.parent.name in slugs}

    def strays(self) -> list[Path]:
        """Files that lie among the tables, and that no command reads."""
        return [path for path in sorted(self.folder.glob("*/*.json")) if path.stem not in operation_names()]

    def table(self, op: Operation, gpu: Gpu) -> Table:
        """This card's table; an empty one if it has none."""
        path = self._path(op, gpu)
        table = read_table(path, op) if path.exists() else Table(FORMAT, op.name, Card(*gpu), [])
        if table.gpu.as_gpu() != gpu:
            raise UserError(f"{path} is for {table.gpu.as_gpu()}, but this is {gpu}. Use another --results folder.")
        return table

    def update(
        self, op: Operation, gpu: Gpu, software: Mapping[str, str], change: Callable[[list[Result]], list[Result]]
    ) -> None:
        """Applies `change` to the rows as they are on disk now, which another process may have added to."""
        path = self._path(op, gpu)
        path.parent.mkdir(parents=True, exist_ok=True)
        with locked(path.parent):
            table = self.table(op, gpu)
            rows = sorted(change(table.rows), key=lambda row: op.order(row.shape))
            write_atomically(path, dump_table(replace(table, rows=rows, software={**table.software, **software})))

    def _path(self, op: Operation, gpu: Gpu) -> Path:
        return self.folder / slug(gpu) / f"{op.name}.json"
