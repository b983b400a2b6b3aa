"""Reads a table: a CSV file as people and spreadsheets save one, or a parquet file."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Sequence
from decimal import Decimal
from pathlib import Path

from ..errors import UserError
from ..files import read_text

DELIMITERS = ",;\t|"
PARQUET_SUFFIXES = (".parquet", ".pq")
MAX_PARQUET_CELLS = 1 << 23  # a small file can hold any number of them


class Sheet(dict[str, dict[str, str]]):
    """Each row's filled cells by column, under its place."""

    def __init__(self, place: str, header: Sequence[str], rows: Iterable[tuple[str, list[str]]]) -> None:
        self.place, self.columns = place, _names(header)  # of the header
        if twice := [name for name in self.columns if name and self.columns.count(name) > 1]:
            raise UserError(f"{place}: the column {twice[0]} appears twice. Remove one.")
        super().__init__((place, _row(self.columns, cells, place)) for place, cells in rows)


def read_sheet(path: Path, landmarks: Collection[str]) -> Sheet:
    """The header is the first line with a `landmarks` column."""
    sheet = _read_parquet(path) if path.suffix.lower() in PARQUET_SUFFIXES else _read_csv(path, landmarks)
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


def _read_csv(path: Path, landmarks: Collection[str]) -> Sheet | None:
    text = read_text(path)
    for delimiter in DELIMITERS:
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        try:
            lines = [(f"{path}:{reader.line_num}", [cell.strip() for cell in line]) for line in reader]
        except csv.Error as error:
            raise UserError(f"{path}:{reader.line_num}: not valid CSV: {error}. Correct the file.") from None
        lines = [(place, cells) for place, cells in lines if any(cells) and not cells[0].startswith("#")]
        for i, (place, cells) in enumerate(lines):
            if set(_names(cells)) & set(landmarks) and len(cells) > 1:
                return Sheet(place, cells, (line for line in lines[i + 1 :] if line[1] != cells))
    return None


def _names(header: Sequence[str]) -> list[str]:
    return [re.sub(r"[\s-]+", "_", cell.strip().lower()) for cell in header]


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
