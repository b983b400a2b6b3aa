"""Reads the shapes of a workload: a table with a column for each size, or one of aiconfigurator's."""

import textwrap
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from ..errors import UserError, choices
from .aiconfigurator import READERS, Lacking, read_row
from .layer import LAYER
from .sheets import Sheet, cell_value, read_sheet

MOST_LISTED = 400  # characters


class Request(NamedTuple):
    op: str
    given: dict[str, int | str]  # not checked yet
    place: str


def read_workload(path: Path, sizes: Mapping[str, Collection[str]], say: Callable[[str], None]) -> list[Request]:
    """`sizes` has the names that each operation takes."""
    sheet = read_sheet(path, ("op", "op_name"), {*sizes, *READERS})
    if not sheet:
        raise UserError(f"{path} has no row below its header. Add one for each shape.")
    if any("op" in row for row in sheet.values()) or "op_name" not in sheet.columns:
        return _ours(path, sheet, sizes, say)
    return _theirs(path, sheet, say)


def _ours(path: Path, sheet: Sheet, sizes: Mapping[str, Collection[str]], say: Callable[[str], None]) -> list[Request]:
    known, requests = {name for names in sizes.values() for name in names}, []
    if unused := sorted({name for row in sheet.values() for name in row} - {"op", *known}):
        listed = textwrap.shorten(", ".join(unused), MOST_LISTED, placeholder=" and more")
        say(f"warning: {path}: these columns name no size, and are left out: {listed}.")
    for place, row in sheet.items():
        if sheet.columns[0] in known and row.get(sheet.columns[0], "").startswith("#"):
            continue  # no size starts so, and so the row is a comment
        if (op := row.get("op", "").lower()) not in sizes:
            problem = f"tilefit tunes no operation {row['op']!r}" if op else "the row names no operation"
            raise UserError(f"{place}: {problem}. {choices(op, sizes)}")
        given = {name: cell_value(row[name].lower()) for name in row if name in known}
        if op != LAYER:  # beside an operation's sizes, these are only a note
            given = {name: value for name, value in given.items() if name not in ("model", "weights")}
        elif "model" in row:
            given["model"] = row["model"]  # may be a path
        requests.append(Request(op, given, place))
    return requests


def _theirs(path: Path, sheet: Sheet, say: Callable[[str], None]) -> list[Request]:
    requests, lacking = [], Counter[str]()
    for place in sheet:
        try:
            requests.append(Request(*read_row(sheet, place), place))
        except Lacking as kind:
            lacking[str(kind)] += 1
    if lacking:
        problem = f"{path}: tilefit has no kernels for " + ", ".join(f"{n} rows of {op}" for op, n in lacking.items())
        if not requests:
            raise UserError(f"{problem}. Give a table of {', '.join(READERS)} rows in bfloat16 or fp8_block.")
        say(f"warning: {problem}, so they are left out.")
    return requests
