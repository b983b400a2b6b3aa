"""Reads a CSV file as people and spreadsheets save one."""

import csv
import io
import re
from collections.abc import Collection
from decimal import Decimal
from pathlib import Path

from ..errors import UserError
from ..files import read_text

DELIMITERS = ",;\t|"


def read_sheet(path: Path, landmarks: Collection[str]) -> dict[str, dict[str, str]]:
    """Each row's filled cells by column, under its place. The header is the first line with a `landmarks` column."""
    text = read_text(path)
    for delimiter in DELIMITERS:
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        try:
            lines = [(f"{path}:{reader.line_num}", [cell.strip() for cell in line]) for line in reader]
        except csv.Error as error:
            raise UserError(f"{path}:{reader.line_num}: not valid CSV: {error}. Correct the file.") from None
        lines = [(place, cells) for place, cells in lines if any(cells) and not cells[0].startswith("#")]
        for i, (place, cells) in enumerate(lines):
            header = [re.sub(r"[\s-]+", "_", cell.lower()) for cell in cells]
            if set(header) & set(landmarks) and len(header) > 1:
                if twice := [name for name in header if name and header.count(name) > 1]:
                    raise UserError(f"{place}: the column {twice[0]} appears twice. Remove one.")
                return {place: _row(header, row, place) for place, row in lines[i + 1 :] if row != cells}
    raise UserError(f"{path} has no column named {' or '.join(landmarks)}. Start it with a header such as op,m,n,k.")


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
