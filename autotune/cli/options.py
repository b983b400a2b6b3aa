"""The options that commands share, and what they select."""

import functools
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..errors import UserError
from ..measure.occupancy import require_idle
from ..ops import OWN, Operation, operation, operations
from ..ops.definition import MAX_SIZE
from ..runtime.signature import Shape
from ..spaces.space import adopt_declared
from ..tables.overlay import Overlay
from ..tables.store import DEFAULT, Results
from ..workloads.models import Deployment, deploy, dtype_name, kv_dtype_name, weights_name, x_dtype_name
from .output import say


def _percentage(value: float) -> float:
    if not value >= 0:  # no time is above a NaN, so every row would pass
        raise UserError(f"--tolerance is {value}. Give a percentage of 0 or more, such as 5.")
    return value


def _adopted(spaces: list[Path] | None) -> list[Path] | None:
    adopt_declared(spaces or ())
    return spaces


Ops = Annotated[list[str] | None, Argument(metavar="[OP]...", help="Operations. Default: all.", show_default=False)]
Models = Annotated[
    list[str] | None, Option("--model", help="A preset such as deepseek-v3, or a config.json. Repeatable.")
]
Tp = Annotated[list[int] | None, Option("--tp", min=1, help="Tensor-parallel size. Default: 1. Repeatable.")]
Dtype = Annotated[
    list[str] | None, Option("--dtype", help="bf16 or fp16. Default: the model's own, or else bf16. Repeatable.")
]
KvDtype = Annotated[
    list[str] | None, Option("--kv-dtype", help="fp8 for MLA, or int8 for Qwen. Default: as --dtype. Repeatable.")
]
Weights = Annotated[
    list[str] | None,
    Option("--weights", metavar="fp8|bf16", help="The projections' weights. Default: the model's own. Repeatable."),
]
PageSize = Annotated[
    list[int] | None, Option("--page-size", min=1, max=MAX_SIZE, help="Tokens in a page. Default: 64. Repeatable.")
]
QLen = Annotated[
    list[int] | None, Option("--q-len", min=1, max=MAX_SIZE, help="Query tokens a sequence in decode. Repeatable.")
]
Workload = Annotated[
    list[Path] | None,
    Option("--workload", metavar="FILE", help="A CSV or parquet table: ours, or aiconfigurator's. Repeatable."),
]
Folder = Annotated[
    Path | None, Option("--results", metavar="DIR", help="The folder of your tables. Default: ./results.")
]
Spaces = Annotated[
    list[Path] | None,
    Option("--space", metavar="FILE.yaml", callback=_adopted, help="Your own variants or operation. Repeatable."),
]
Slugs = Annotated[list[str] | None, Option("--gpu", metavar="SLUG", help="Only this card's tables. Repeatable.")]
Shapes = Annotated[list[str] | None, Option("--shape", help="Sizes, such as m=8,n=2112,k=7168. Repeatable.")]
Tolerance = Annotated[float, Option(metavar="PCT", callback=_percentage, help="How much slower a row may be.")]
AllowBusy = Annotated[bool, Option("--allow-busy", help="Measure even on a GPU that another process is using.")]
Json = Annotated[bool, Option("--json", help="Print one JSON value.")]

Given = Mapping[str, int | str]  # sizes and dtypes as a user wrote them

_SPELLINGS = {"dtype": dtype_name, "kv_dtype": kv_dtype_name, "x_dtype": x_dtype_name, "weights": weights_name}


def deployments(models: Sequence[str] | None, tps: Sequence[int] | None) -> list[Deployment]:
    return [deploy(model, tp) for model in models or () for tp in tps or [1]]


def readable(folder: Path | None) -> Results:
    """One folder, without the shipped tables beneath it."""
    results = Results.to_read(folder)
    if results.shipped:
        _say_only_shipped(DEFAULT)
    return results


def overlaid(folder: Path | None) -> Overlay:
    overlay = Overlay.to_read(folder)
    if not overlay.own.cards():
        _say_only_shipped(overlay.own.folder)
    return overlay


def _say_only_shipped(folder: Path) -> None:
    say(f"There is no table in {folder}/, so these are the ones that ship with tilefit.")


def warn_of_strays(results: Results, outcome: str) -> None:
    for path in results.strays():
        say(f"warning: {path} is no operation's table, so it was not {outcome}. If it is your own, pass its --space.")


def require_compiling(spaces: Sequence[Path] | None, but: Collection[tuple[str, str]] = ()) -> None:
    if spaces:
        from ..codegen.own_variants import require_compiling

        require_compiling(spaces, but)


def admission(allow_busy: bool) -> Callable[[str], None] | None:
    """For a `Worker`."""
    return None if allow_busy else functools.partial(require_idle, say)


def read_devices(text: str) -> dict[int, str]:
    """Each number of --gpus, with CUDA's name for that GPU. The numbers count the visible ones."""
    parts = [part.strip() for part in text.split(",")]
    numbers = [int(part) for part in parts if part.isdecimal() and len(part) < 4]
    if len(set(numbers)) < len(parts):
        raise UserError(f"cannot read --gpus {text!r}. Give each GPU's number once, as in --gpus 0,1.")
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return {number: str(number) for number in numbers}
    visible = listed.replace(",", " ").split()
    if max(numbers) >= len(visible):
        raise UserError(
            f"--gpus names GPU {max(numbers)}, but CUDA_VISIBLE_DEVICES={listed!r} shows {len(visible)}. "
            "Count those from 0, or unset it."
        )
    return {number: visible[number] for number in numbers}


def read_sizes(text: str) -> Given:
    given: dict[str, int | str] = {}
    for item in text.split(","):
        name, _, value = (part.strip() for part in item.partition("="))
        if not (name and value) or name.lower() in given:
            raise UserError(f"--shape {text!r}: cannot read {item!r}. Give each size once, as in m=8,n=2112,k=7168.")
        given[name.lower()] = int(value) if value.isdecimal() and len(value) < 20 else value
    return given


def spelled(given: Given, place: str = "") -> Given:
    """With each dtype under its one name. A user's operation may have other dtypes under the same keys."""
    own = {entry for op in OWN.values() for form in op.forms for entry in form.items()}
    usual = {name: value for name, value in given.items() if name in _SPELLINGS and (name, value) not in own}
    try:
        return {**given, **{name: _SPELLINGS[name](str(value)) for name, value in usual.items()}}
    except UserError as error:
        raise UserError(f"{place}: {error}" if place else str(error)) from None


def parse_shape(
    op: Operation, text: str, dtype: str | None = None, *, needs_axes: bool = True, defaults: Given | None = None
) -> Shape:
    given, place = {**(defaults or {}), **({"dtype": dtype} if dtype else {}), **read_sizes(text)}, f"--shape {text!r}"
    return op.checked_shape(spelled(given, place), place, needs_axes=needs_axes)


def tuned_operations(names: Sequence[str] | None, *, with_shape: bool = False) -> list[Operation]:
    """The named ones, or all, less those that have nothing to search."""
    ops = operations(names)
    for op in map(operation, names) if names and with_shape else ():
        if steps := op.signature.calls:
            raise UserError(
                f"{op.name} takes no --shape, because its steps count their sizes differently. "
                f"Name {' or '.join(step for step in steps if operation(step).signature.tuned)} instead."
            )
    tuned = [op for op in ops if op.signature.tuned]
    if not tuned:
        subject = " and ".join(op.name for op in ops)
        raise UserError(f"{subject}: there is nothing to tune, and so no table. Name another operation, or none.")
    return tuned
