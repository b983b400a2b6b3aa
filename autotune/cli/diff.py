"""tilefit diff."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit

from ..errors import UserError
from ..runtime.signature import describe
from ..tables.changes import REGRESSIONS, Change, changes
from ..tables.format import as_json
from ..tables.store import Results
from . import options
from .output import print_columns, print_json, tell


def diff(
    old: Annotated[Path, Argument(metavar="OLD_DIR", help="A results folder.")],
    new: Annotated[Path, Argument(metavar="NEW_DIR", help="Another.")],
    tolerance: options.Tolerance = 5,
    spaces: options.Spaces = None,
    json: options.Json = False,
) -> None:
    """List the rows that got faster, slower, came or went, and fail if one got slower or went. Needs no GPU."""
    folders = Results.named(old), Results.named(new)
    for results in folders:
        options.warn_of_strays(results, "compared")
    rows = [change for op in options.tuned_operations(None) for change in changes(op, *folders, tolerance / 100)]
    if not rows:
        raise UserError(f"neither {old} nor {new} holds a row. Name the folders that hold <gpu>/<op>.json.")
    counts, changed = Counter(row.status for row in rows), [row for row in rows if row.status != "same"]
    passed = not any(counts[status] for status in REGRESSIONS)
    if json:
        print_json({"passed": passed, "counts": counts, "rows": list(map(_entry, changed))})
    else:
        if changed:
            header = ["status", "table", "row", "old us", "new us", "change", "baseline's", "kernel"]
            print_columns(header, list(map(_line, changed)))
        tally = ", ".join(f"{count} {status}" for status, count in counts.most_common())
        tell(f"{'Passed' if passed else 'Failed'}: {tally}.")
    if not passed:
        raise Exit(1)


def _entry(change: Change) -> dict[str, Any]:
    old, new = (row and as_json(row) for row in (change.old, change.new))
    return change._asdict() | {"shape": change.row.shape, "old": old, "new": new}


def _line(change: Change) -> list[object]:
    """The baseline's change shows whether the host differed."""
    gpu, op, status, old, new = change
    times = [float(row.time_us) if row else "" for row in (old, new)]
    rises = ["", ""]
    if old and new:
        rises = [f"{new.time_us / old.time_us - 1:+.1%}", f"{new.baseline_us / old.baseline_us - 1:+.1%}"]
    kernel = " -> ".join(dict.fromkeys(str(row.winner) for row in (old, new) if row))
    if change.new_steps:
        kernel += f" (new kernels for {', '.join(change.new_steps)})"
    shape = describe(change.row.shape) + " (edge)" * change.row.edge
    return [status, f"{gpu}/{op}", shape, *times, *rises, kernel]
