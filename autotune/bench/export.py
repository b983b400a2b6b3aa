"""Writes measurements as aiconfigurator's tables: DIR/data/<system>/<family>/<backend>/<version>/<file>."""

import contextlib
import csv
import importlib.util
import io
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from .. import __version__
from ..errors import UserError
from ..files import locked, require_writable, write_atomically
from ..runtime.formats import PAGE_SIZE
from ..runtime.selection import Gpu
from ..runtime.signature import Shape
from ..tables.format import slug
from ..workloads.aiconfigurator import Row
from ..workloads.sheets import read_sheet
from .labels import KINDS, Cells, Kind, NoPlace, labelled

VERSION = f"tilefit-{__version__}"
FIX = "Give --export a folder that you can write to."
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_ORIGIN = ("framework", "version", "device", "op_name", "kernel_source")
_PAGES = " page_size="  # follows the kernel's name for any but the usual one, since no column of theirs holds it
# By the start of a card's slug, where their name is not the slug itself.
_SYSTEMS = {
    "a100-sxm": "a100_sxm", "a100-pcie": "a100_pcie", "a100-80gb-pcie": "a100_pcie", "h200-nvl": "h200_nvl",
    "h200": "h200_sxm", "b200": "b200_sxm", "b300": "b300_sxm", "rtx-pro-6000-blackwell-server": "rtx_pro_6000_server",
}  # fmt: skip


def system_name(gpu: Gpu) -> str:
    """A MIG slice is a system of its own."""
    words = slug(gpu).split("-")
    whole = (name for start, name in _SYSTEMS.items() if slug(gpu).startswith(start) and "mig" not in words)
    return next(whole, "_".join(words))


class Export:
    def __init__(self, root: Path, backend: str, gpu: Gpu) -> None:
        """Refuses now what `write` would fail on after the timing."""
        self._root, self._backend, self._gpu, self._system = root, backend, gpu, system_name(gpu)
        for kind in dict.fromkeys(KINDS.values()):
            require_writable(self._path(kind).parent, FIX)
            self._earlier(kind)

    def require_room(self, planned: Iterable[tuple[str, Shape]]) -> None:
        """Refuses operations at shapes whose times would take the place of a different measurement."""
        tables = defaultdict[Kind, list[Cells]](list)
        for op, shape in planned:
            with contextlib.suppress(NoPlace):
                cells = self._cells(op, shape, kernel="", time_us=0)
                tables[KINDS[str(cells["op_name"])]].append(cells)
        for kind, new in tables.items():
            self._joined(kind, new)

    def write(self, rows: Iterable[Mapping[str, Any]], say: Callable[[str], None]) -> dict[str, Any]:
        """`rows` are those of `bench --json`. Gives the files that were written, and the rows that have no place."""
        tables, left_out = defaultdict[Kind, list[Cells]](list), []
        for row in rows:
            try:
                cells = self._cells(row["op"], row["shape"], row["kernel"], row["time_us"])
            except NoPlace as reason:
                left_out.append({"op": row["op"], "shape": row["shape"], "reason": str(reason)})
                continue
            tables[KINDS[str(cells["op_name"])]].append(cells)
        for (op, why), count in Counter((row["op"], row["reason"]) for row in left_out).items():
            say(f"Not exported: {count} rows of {op}, because {why}.")
        files = [file for kind, new in tables.items() for file in self._merge(kind, new)]
        if files and not _has_pyarrow():
            say("warning: pyarrow is not installed, so there are only CSV files. aiconfigurator needs them as parquet.")
        if files:
            count = sum(map(len, tables.values()))
            say(f"Exported {count} rows to {self._root}, as {self._system} {self._backend} {VERSION}.")
            self._describe_system(say)
        return {"files": list(map(str, files)), "left_out": left_out}

    def _cells(self, op: str, shape: Shape, kernel: str, time_us: float) -> Cells:
        """Raises NoPlace."""
        origin: Cells = {"framework": "tilefit", "version": VERSION, "device": self._gpu.name}
        pages = "" if (size := shape.get("page_size", PAGE_SIZE)) == PAGE_SIZE else f"{_PAGES}{size}"
        return origin | labelled(op, shape) | {"kernel_source": kernel + pages, "latency": round(time_us / 1e3, 6)}

    def _joined(self, kind: Kind, new: list[Cells]) -> list[Cells]:
        """The earlier rows and the new ones, in order. A new one replaces only another time of the same call."""
        latest: dict[tuple[object, ...], Cells] = {}
        for row in (*self._earlier(kind), *new):
            place = tuple(row[column] for column in ("op_name", *kind.labels, *kind.sizes))
            if row["device"] != self._gpu.name:
                raise UserError(f"{self._path(kind)} has the times of {row['device']}. Give --export another folder.")
            if len(sizes := {_page_size(row), _page_size(latest.get(place, row))}) > 1:
                raise UserError(
                    f"{self._path(kind)} has no column to tell page sizes {' and '.join(sorted(sizes))} apart. "
                    "Give one --page-size, and an --export folder of its own."
                )
            latest[place] = row
        return [latest[place] for place in sorted(latest)]

    def _path(self, kind: Kind) -> Path:
        return self._root / "data" / self._system / kind.family / self._backend / VERSION / f"{kind.file}.parquet"

    def _earlier(self, kind: Kind) -> list[Cells]:
        """Those of the parquet file, which is the one that their loader reads, or else of its CSV copy.

        Without pyarrow a parquet file is refused, so the two never drift apart.
        """
        paths = self._path(kind), self._path(kind).with_suffix(".csv")
        if folder := next(filter(Path.is_dir, paths), None):
            raise UserError(f"cannot write to {folder}: it is a folder. {FIX}")
        if not (path := next(filter(Path.exists, paths), None)):
            return []
        if path == paths[0] and not _has_pyarrow():
            raise UserError(f"cannot add to {path} without pyarrow. Run `pip install pyarrow`, or give a new folder.")
        sheet = read_sheet(path, ["op_name"], KINDS)
        return [_stored_cells(kind, Row(sheet, place), place) for place in sheet]

    def _merge(self, kind: Kind, new: list[Cells]) -> list[Path]:
        path = self._path(kind)
        path.parent.mkdir(parents=True, exist_ok=True)
        with locked(path.parent):
            rows = self._joined(kind, new)
            types = dict.fromkeys((*_ORIGIN, *kind.labels), "string") | dict.fromkeys(kind.sizes, "int64")
            types["latency"] = "float64"
            files = {path: _as_parquet(rows, types)} if _has_pyarrow() else {}
            files[path.with_suffix(".csv")] = _as_csv(rows, list(types))
            for file, contents in files.items():
                write_atomically(file, contents)
        return list(files)

    def _describe_system(self, say: Callable[[str], None]) -> None:
        """Their loader wants their description of the system beside the data."""
        target, theirs = self._root / f"{self._system}.yaml", importlib.util.find_spec("aiconfigurator_core")
        if target.exists():
            return
        if theirs and theirs.origin and (source := Path(theirs.origin).parent / "systems" / target.name).exists():
            with locked(self._root):
                write_atomically(target, source.read_bytes())
        else:
            say(f"aiconfigurator also needs {target}. Copy or adapt one from aiconfigurator_core/systems.")


def _page_size(row: Cells) -> str:
    return str(row["kernel_source"]).partition(_PAGES)[2] or str(PAGE_SIZE)


def _has_pyarrow() -> bool:
    return importlib.util.find_spec("pyarrow") is not None


def _as_parquet(rows: list[Cells], types: dict[str, str]) -> bytes:
    import pyarrow.parquet

    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows, pyarrow.schema(types)), file, compression="snappy")
    return file.getvalue()


def _as_csv(rows: list[Cells], columns: list[str]) -> bytes:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(columns)
    for row in rows:
        cells = (row[column] for column in columns)
        writer.writerow(f"'{c}" if isinstance(c, str) and c.startswith(_FORMULA_STARTS) else c for c in cells)
    return text.getvalue().encode()


def _stored_cells(kind: Kind, row: Row, place: str) -> Cells:
    try:
        latency = float(row.text("latency"))
    except ValueError:
        latency = math.nan
    if not 0 < latency < math.inf:
        raise UserError(f"{place}: latency is {row.text('latency')!r}. Give milliseconds, or delete the row.")
    texts: Cells = {column: row.text(column) for column in (*_ORIGIN, *kind.labels)}
    return texts | {column: row.number(column, least=0) for column in kind.sizes} | {"latency": latency}
