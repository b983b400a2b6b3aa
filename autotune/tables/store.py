"""A results folder. Writers take turns and replace a file at once, so no row is lost and no reader sees half a file."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path

from ..errors import UserError
from ..files import locked, write_atomically
from ..ops import Operation, operation_names
from ..paths import SHIPPED_RESULTS
from ..runtime.selection import Gpu
from .format import FORMAT, Card, Result, Table, dump_table, read_table, slug

DEFAULT = Path("results")


@dataclass(frozen=True)
class Results:
    folder: Path
    shipped: bool = False

    @classmethod
    def of_tilefit(cls) -> "Results":
        return cls(SHIPPED_RESULTS, shipped=True)

    @classmethod
    def named(cls, name: str | PathLike[str]) -> "Results":
        """An empty one is fine, as before the first `tune`."""
        folder = Path(name)
        if not folder.is_dir():
            raise UserError(f"{name} is not a folder. Name the one that `tilefit tune` wrote.")
        if not cls(folder).cards() and any(path.stem in operation_names() for path in folder.glob("*.json")):
            raise UserError(f"{name} is one card's folder. Name the folder above it.")
        return cls(folder)

    @classmethod
    def to_read(cls, named: str | PathLike[str] | None) -> "Results":
        """One folder, to be judged by its own rows. The shipped one stands in for a default that holds no table."""
        if named is not None:
            return cls.named(named)
        return cls(DEFAULT) if cls(DEFAULT).cards() else cls.of_tilefit()

    def cards(self) -> set[str]:
        """The slugs that have a table."""
        return {path.parent.name for path in self.folder.glob("*/*.json") if path.stem in operation_names()}

    def paths(self, op: Operation) -> dict[str, Path]:
        """By slug."""
        return {path.parent.name: path for path in sorted(self.folder.glob(f"*/{op.name}.json"))}

    def tables(self, op: Operation, slugs: Collection[str] | None = None) -> dict[str, Table]:
        """By slug. `slugs` narrows them."""
        return {name: read_table(path, op) for name, path in self.paths(op).items() if slugs is None or name in slugs}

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
