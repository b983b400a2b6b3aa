"""What `show --model` prints: each card's coverage, and the command that tunes the rest."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from ..runtime.signature import Shape, describe
from ..tables.coverage import NO_ROWS, Coverage
from .output import print_columns, print_json, tell

Flags = Mapping[str, Sequence[object] | None]  # each one's values, as they were given


def print_coverage(cards: Mapping[str, Sequence[Coverage]], flags: Flags, json: bool) -> None:
    """`cards` are by slug."""
    if json:
        listed = [
            {"gpu": slug, "keys": [*map(_as_json, keys)], "tune": _tune_command(keys, flags)}
            for slug, keys in cards.items()
        ]
        return print_json(listed)
    for slug, keys in cards.items():
        lines = [[one.op, describe(one.key), one.status, f"{one.tuned} of {one.shapes}", _rest(one)] for one in keys]
        tell(f"{slug}:")
        print_columns(["op", "key", "status", "tuned", "the rest"], lines)
        command = _tune_command(keys, flags)
        tell(f"To tune the rest, run this on that card:\n  {command}" if command else "There is nothing left to tune.")
    return None


def _as_json(one: Coverage) -> dict[str, Any]:
    return {**one._asdict(), "status": one.status}


def _tune_command(keys: Sequence[Coverage], flags: Flags) -> str | None:
    """It keeps the user's rows, unless one of them may be what cannot serve."""
    ops = dict.fromkeys(one.op for one in keys if one.status != "tuned" or one.edges_unmeasured)
    keeps = ["--missing"] * all(reason == NO_ROWS for one in keys for reason in one.fallbacks)
    given = [word for flag, values in flags.items() for value in values or () for word in (flag, str(value))]
    return shlex.join(["tilefit", "tune", *ops, *given, *keeps]) if ops else None


def _rest(one: Coverage) -> str:
    borrowed = [f"from {_lenders(one.lenders)}"] if one.lenders else []
    edges = [f"edges not measured for {one.edges_unmeasured}"] if one.edges_unmeasured else []
    return "; ".join([*one.fallbacks, *edges, *borrowed])


def _lenders(lenders: Sequence[Shape]) -> str:
    """As in "h100-sxm, heads=16/20"."""
    parts = []
    for name in sorted({name for lender in lenders for name in lender}, key=lambda name: (name != "gpu", name)):
        values = "/".join(map(str, sorted({lender[name] for lender in lenders if name in lender})))
        parts.append(values if name == "gpu" else f"{name}={values}")
    return ", ".join([*parts, *([] if all(lenders) else ["other sizes"])])
