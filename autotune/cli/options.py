"""The options that commands share, and what they select."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..errors import UserError
from ..ops import Operation
from ..runtime.signature import Shape
from ..tables.format import Table
from ..tables.store import Results
from ..workloads.models import Deployment, deploy, dtype_name
from .output import say

Ops = Annotated[list[str] | None, Argument(metavar="[OP]...", help="Operations. Default: all.", show_default=False)]
Models = Annotated[
    list[str] | None, Option("--model", help="A preset such as deepseek-v3, or a config.json. Repeatable.")
]
Tp = Annotated[int, Option("--tp", min=1, help="Tensor-parallel size.")]
Dtype = Annotated[str | None, Option("--dtype", help="bf16 or fp16. Default: the model's own, or else bf16.")]
Folder = Annotated[Path | None, Option("--results", metavar="DIR", help="The tables' folder. Default: ./results.")]
Spaces = Annotated[list[Path] | None, Option("--space", metavar="FILE.yaml", help="Your own variants. Repeatable.")]
Slugs = Annotated[list[str] | None, Option("--gpu", metavar="SLUG", help="Only this card's tables. Repeatable.")]
Shapes = Annotated[list[str] | None, Option("--shape", help="Sizes, such as m=8,n=2112,k=7168. Repeatable.")]
Json = Annotated[bool, Option("--json", help="Print one JSON value.")]


def deployments(models: Sequence[str] | None, tp: int, dtype: str | None = None) -> list[Deployment]:
    return [deploy(model, tp, dtype) for model in models or ()]


def readable(folder: Path | None) -> Results:
    results = Results.to_read(folder)
    if results.shipped:
        say("There is no ./results, so these are the tables that ship with tilefit.")
    return results


def parse_shape(op: Operation, text: str, dtype: str | None = None, *, needs_axes: bool = True) -> Shape:
    given: dict[str, int | str] = {}
    for item in text.split(","):
        name, _, value = (part.strip() for part in item.partition("="))
        if not (name and value) or name.lower() in given:
            raise UserError(f"--shape {text!r}: cannot read {item!r}. Give each size once, as in m=8,n=2112,k=7168.")
        given[name.lower()] = int(value) if value.isdecimal() and len(value) < 20 else value
    if spelling := given.get("dtype", dtype):
        given["dtype"] = dtype_name(str(spelling))
    return op.checked_shape(given, f"--shape {text!r}", needs_axes=needs_axes)


def narrowed(op: Operation, table: Table, wanted: Sequence[Deployment]) -> Table:
    """The rows that serve those deployments, in any dtype. With no deployment, all."""
    keys = [key for deployment in wanted for own in op.keys_for(deployment) for key in (own, *op.heirs(own))]
    return replace(table, rows=[row for row in table.rows if not wanted or op.key(row.shape) in keys])
