"""Reads the shapes of a workload: a table with a column for each size, or one of aiconfigurator's."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from ..errors import UserError, choices
from .sheets import cell_value, read_sheet

# For each op_name of aiconfigurator's: our operation, and the column behind each of its sizes.
_ABSORB = {"heads": "num_heads", "tokens": "num_tokens"}
_THEIRS = {
    "gemm": ("qkv_a_gemm", {"m": "m", "n": "n", "k": "k"}),
    "mla_gen_pre": ("mla_gen_pre", _ABSORB),
    "mla_gen_post": ("mla_gen_post", _ABSORB),
    "mla_generation": ("mla_decode", {"heads": "num_heads", "batch": "batch_size", "q_len": "isl", "kv_len": "step"}),
}
_THEIR_DTYPES = ("gemm_dtype", "bmm_dtype", "mla_dtype")
_THEIR_16_BITS = ("bfloat16", "float16")  # both mean bf16


class Request(NamedTuple):
    op: str
    given: dict[str, int | str]  # not checked yet
    place: str


def read_workload(path: Path, sizes: Mapping[str, Collection[str]], say: Callable[[str], None]) -> list[Request]:
    """`sizes` has the names that each operation takes."""
    rows = read_sheet(path, ("op", "op_name"))
    if not rows:
        raise UserError(f"{path} has no row below its header. Add one for each shape.")
    if any("op" in row for row in rows.values()) or not any("op_name" in row for row in rows.values()):
        return _ours(path, rows, sizes, say)
    found = [_theirs(row, place) for place, row in rows.items()]
    requests = [request for request in found if isinstance(request, Request)]
    lacking = Counter(request for request in found if isinstance(request, str))
    if lacking:
        problem = f"{path}: tilefit has no kernels for " + ", ".join(f"{n} rows of {op}" for op, n in lacking.items())
        if not requests:
            raise UserError(f"{problem}. Give a table of 16-bit {', '.join(_THEIRS)} rows.")
        say(f"warning: {problem}, so they are left out.")
    return requests


def _ours(
    path: Path, rows: Mapping[str, Mapping[str, str]], sizes: Mapping[str, Collection[str]], say: Callable[[str], None]
) -> list[Request]:
    known, requests = {name for names in sizes.values() for name in names}, []
    if unused := sorted({name for row in rows.values() for name in row} - {"op", *known}):
        say(f"warning: {path}: these columns name no size, and are left out: {', '.join(unused)}.")
    for place, row in rows.items():
        if (op := row.get("op", "").lower()) not in sizes:
            problem = f"tilefit tunes no operation {row['op']!r}" if op else "the row names no operation"
            raise UserError(f"{place}: {problem}. {choices(op, sizes)}")
        requests.append(Request(op, {name: cell_value(row[name].lower()) for name in row if name in known}, place))
    return requests


def _theirs(row: Mapping[str, str], place: str) -> Request | str:
    """Or else the name of what tilefit lacks."""

    def number(column: str) -> int:
        if not isinstance(value := cell_value(row.get(column, "")), int):
            raise UserError(f"{place}: {column} is {value!r}. Give a whole number, with no separators.")
        return value

    if not (name := row.get("op_name", "").lower()):
        raise UserError(f"{place}: op_name is empty. Fill it in, or delete the row.")
    if name not in _THEIRS:
        return name
    dtype = next((row[column].lower() for column in _THEIR_DTYPES if column in row), _THEIR_16_BITS[0])
    if dtype not in _THEIR_16_BITS:
        return f"{name} in {dtype}"
    op, columns = _THEIRS[name]
    given: dict[str, int | str] = {size: number(column) for size, column in columns.items()}
    if "kv_len" in given:
        given["kv_len"] = number("step") + number("isl")
        if (cache := row.get("kv_cache_dtype", dtype).lower()) not in _THEIR_16_BITS:
            given["kv_dtype"] = cache
    return Request(op, given, place)
