"""Reads a table: a CSV file as people and spreadsheets save one, or a parquet file."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from ..errors import UserError
from ..files import read_text

DELIMITERS = ",;\t|"
PARQUET_SUFFIXES = (".parquet", ".pq")
MAX_PARQUET_CELLS = 1 << 23  # a small file can hold any number of them


class Sheet(dict[str, dict[str, str]]):
    """Each row's filled cells by column, under its place."""

    def __init__(self, place: str, header: Sequence[str], rows: Iterable[tuple[str, list[str]]]) -> None:
        self.place, self.columns = place, _names(header)  # of the header
        if twice := [name for name, count in Counter(self.columns).items() if name and count > 1]:
            raise UserError(f"{place}: the column {twice[0]} appears twice. Remove one.")
        super().__init__((place, _row(self.columns, cells, place)) for place, cells in rows)


def read_sheet(path: Path, landmarks: Collection[str], ops: Collection[str]) -> Sheet:
    """The header is the first line with a `landmarks` column. A row that matters names one of `ops`."""
    sheet = _read_parquet(path) if path.suffix.lower() in PARQUET_SUFFIXES else _read_csv(path, landmarks, ops)
    if sheet is None or not set(sheet.columns) & set(landmarks):
        raise UserError(
            f"{path} has no column named {' or '.join(landmarks)}. Start it with a header such as op,m,n,k."
        )
    return sheet


def _read_parquet(path: Path) -> Sheet:
    try:
        import pyarrow.parquet
    except ImportError:
        raise UserError(f"cannot read {path} without pyarrow. Run `pip install pyarrow`, or give it as CSV.") from None

    try:
        with path.open("rb") as file:
            parquet = pyarrow.parquet.ParquetFile(file)
            if parquet.metadata.num_rows * parquet.metadata.num_columns > MAX_PARQUET_CELLS:
                raise UserError(f"{path} has {parquet.metadata.num_rows} rows, which is too many. Give a part of it.")
            table = parquet.read(use_threads=False)
        columns = [["" if cell is None else str(cell).strip() for cell in one.to_pylist()] for one in table.columns]
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or str(error).strip().rstrip(".")
        raise UserError(f"cannot read {path} as parquet: {reason}. Check the path, or restore the file.") from None
    rows = enumerate(zip(*columns, strict=True), 1)
    return Sheet(str(path), table.column_names, ((f"{path}, row {i}", list(row)) for i, row in rows if any(row)))


class _Record(NamedTuple):
    place: str  # of its first line
    cells: list[str]
    flaw: str | None  # with the fix


def _read_csv(path: Path, landmarks: Collection[str], ops: Collection[str]) -> Sheet | None:
    """A header that starts with # counts only where there is no other."""
    text, marked = read_text(path), None
    for delimiter in (one for one in DELIMITERS if one in text):
        records = _records(path, text, delimiter, ops)
        for header in records:
            if len(header.cells) > 1 and not set(landmarks).isdisjoint(_header_names(header.cells)):
                if not header.cells[0].startswith("#"):
                    return _sheet(header, records, landmarks)
                marked = marked or (header, delimiter)
    if not marked:
        return None
    header, delimiter = marked
    return _sheet(header, itertools.dropwhile(header.__ne__, _records(path, text, delimiter, ops)), landmarks)


def _records(path: Path, text: str, delimiter: str, ops: Collection[str]) -> Iterator[_Record]:
    """Those that are not blank. Under the wrong delimiter any may have a flaw, so none is raised here."""
    lines = io.StringIO(text, newline="").readlines()
    reader, start = csv.reader([*lines, ""], delimiter=delimiter, skipinitialspace=True), 1
    try:
        for cells in reader:
            is_open = reader.line_num > len(lines) and bool(cells)
            if is_open or (reader.line_num > start and any(_holds_a_row(cell, delimiter, ops) for cell in cells)):
                yield _Record(
                    f"{path}:{start}", cells, 'a quote opens here and is not closed. Close it, or remove the "'
                )
            elif any(cells := [cell.strip() for cell in cells]):
                yield _Record(f"{path}:{start}", cells, None)
            start = reader.line_num + 1
    except csv.Error as error:
        yield _Record(f"{path}:{start}", [], f"not valid CSV: {error}. Look for a quote that is not closed")


def _holds_a_row(cell: str, delimiter: str, ops: Collection[str]) -> bool:
    """A note may run over several lines. But so does a stray quote, as far as the next one, and hides the rows."""
    lines = cell.lower().splitlines()
    parts = (part for line in lines if delimiter in line for part in line.split(delimiter))
    return lines != [cell.lower()] and any(part.strip() in ops for part in parts)


def _sheet(header: _Record, records: Iterable[_Record], landmarks: Collection[str]) -> Sheet:
    names = _header_names(header.cells)
    column = next(i for i, name in enumerate(names) if name in landmarks)

    def is_comment(cells: list[str]) -> bool:
        """A note in the first column may start with # too, as a ticket's number does."""
        names_one = column < len(cells) and cells[column].isidentifier()
        return cells[0].startswith("#") and not (
            names_one and (len(cells) >= len(names) or any(map(str.isdecimal, cells)))
        )

    def rows() -> Iterator[tuple[str, list[str]]]:
        for place, cells, flaw in itertools.chain([header], records):
            if flaw:
                raise UserError(f"{place}: {flaw}.")
            if cells != header.cells and not is_comment(cells):
                yield place, cells

    return Sheet(header.place, names, rows())


def _header_names(cells: Sequence[str]) -> list[str]:
    """numpy writes `# op,m,n,k`."""
    return _names([cells[0].removeprefix("#") or cells[0], *cells[1:]])


def _names(header: Sequence[str]) -> list[str]:
    return ["_".join(cell.lower().replace("-", " ").split()) for cell in header]


def _row(header: list[str], cells: list[str], place: str) -> dict[str, str]:
    if any(cells[len(header) :]):
        raise UserError(f"{place}: the row has more cells than the header. Write numbers with no separators.")
    return {name: cell for name, cell in zip(header, cells, strict=False) if name and cell}


def cell_value(text: str) -> int | str:
    """The whole number that `text` can only be, as in 8.0, 7,168 or 2.112e+03.

    Otherwise the text: 1.000 may be 1 or 1000, and 1.31e+05 has lost digits.
    """
    if scientific := re.fullmatch(r"\d\.?(\d{0,20})[eE]\+?(\d\d?)", text):
        return int(Decimal(text)) if int(scientific[2]) <= len(scientific[1]) and Decimal(text) % 1 == 0 else text
    found = re.fullmatch(r"\+?(\d{1,19}|\d{1,3}(?:[,.'\s]\d{3}){1,5})(?:[.,]00?)?", text)
    return int(re.sub(r"\D", "", found[1])) if found and not re.fullmatch(r"\d+[.,]000", text) else text
