"""results/<gpu>/<op>.json. docs/results.md explains the keys; unknown ones are kept as they are."""

import json
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..errors import UserError, choices
from ..files import read_json
from ..ops import Operation
from ..records import parse, require_format
from ..runtime.selection import Gpu
from ..runtime.signature import describe
from ..spaces.space import Candidate

FORMAT = 1
BACKENDS = ("cuda", "triton", "vendor")


@dataclass(frozen=True)
class StepKernel:
    variant: str
    config: dict[str, int]


@dataclass(frozen=True)
class Result:
    shape: dict[str, int | str]
    variant: str
    backend: str
    config: dict[str, int]
    time_us: float
    baseline_us: float
    floor_us: float
    spread_us: float = 0.0
    chained_us: float | None = None
    error: float | None = None
    registers: int = 0
    spills: int = 0
    fingerprint: str = ""
    compiler: str = ""
    study: str = ""  # the search that found it
    edge: bool = False  # not searched: it marks where a neighbour's kernel stops being the fastest
    edges_measured: bool = False  # between this row and the searched one below it
    steps: dict[str, StepKernel] | None = None  # in a row of the whole layer: the kernels that it chose
    extra: dict[str, Any] = field(default_factory=dict)

    @property
    def winner(self) -> Candidate:
        """As it is stored, whether or not a space still has it."""
        return Candidate(self.variant, tuple(self.config.items()))


@dataclass(frozen=True)
class Card:
    name: str
    arch: int
    sms: int
    shared_bytes_per_block: int
    extra: dict[str, Any] = field(default_factory=dict)

    def as_gpu(self) -> Gpu:
        return Gpu(self.name, self.arch, self.sms, self.shared_bytes_per_block)


@dataclass(frozen=True)
class Table:
    format: int
    op: str
    gpu: Card
    rows: list[Result]
    software: dict[str, str] = field(default_factory=dict)  # of the last run that wrote the file
    extra: dict[str, Any] = field(default_factory=dict)


def slug(gpu: Gpu) -> str:
    """The card's folder under results/. The SXM H100 does not say so in its name."""
    name = re.sub(r"[^a-z0-9]+", "-", gpu.name.lower()).strip("-").removeprefix("nvidia-")
    return "h100-sxm" if name == "h100-80gb-hbm3" else name


def read_table(path: Path, op: Operation) -> Table:
    data = read_json(path, keeps_last=False)
    require_format(data, FORMAT, f"{path}:")
    table = parse(Table, data, f"{path}:")
    if table.op != op.name:
        raise UserError(f"{path}: op is {table.op!r}, which is not the file's name. Rename or restore the file.")
    if min(table.gpu.sms, table.gpu.shared_bytes_per_block) < 1 or table.gpu.arch < 80:
        raise UserError(f"{path}: gpu needs an arch of at least 80, and positive sizes. Restore the file.")
    rows: dict[tuple[int | str, ...], Result] = {}
    for i, row in enumerate(table.rows):
        place = f"{path}: rows[{i}]"
        shape = dict(op.checked_shape(row.shape, f"{place}.shape"))
        if row.backend not in BACKENDS:
            raise UserError(f"{place}: unknown backend {row.backend!r}. {choices(row.backend, BACKENDS)}")
        if min(row.time_us, row.baseline_us) <= 0:
            raise UserError(f"{place}: its times must be positive. Restore the file, or delete that row.")
        if op.order(shape) in rows:
            raise UserError(f"{place}: {describe(shape)} has a row already. Delete one of the two.")
        rows[op.order(shape)] = replace(row, shape=shape)
    return replace(table, rows=[rows[place] for place in sorted(rows)])


def as_json(record: Result | Card | Table) -> dict[str, Any]:
    known = {key: value for key, value in vars(record).items() if key != "extra" and value is not None}
    if isinstance(record, Result) and record.steps:
        known["steps"] = {step: vars(kernel) for step, kernel in record.steps.items()}
    return known | record.extra


def dump_table(table: Table) -> str:
    """One row a line, so that a diff shows just the rows that changed."""
    head = {key: value for key, value in as_json(table).items() if key != "rows"} | {"gpu": as_json(table.gpu)}
    lines = [f"  {json.dumps(key)}: {json.dumps(value)}," for key, value in head.items()]
    rows = ",\n".join(f"    {json.dumps(as_json(row))}" for row in table.rows)
    return "\n".join(["{", *lines, '  "rows": [', rows, "  ]", "}\n"])
