"""Progress goes to stderr, and results to stdout."""

import json
import sys
from collections.abc import Sequence


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=1))


def print_columns(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Never wraps, so that a line can be searched for. Floats get two decimals."""
    lines = [header, *([f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    numeric = [any(isinstance(row[i], float) for row in rows) for i in range(len(header))]
    for line in lines:
        cells = zip(line, widths, numeric, strict=True)
        print("  ".join(cell.rjust(width) if right else cell.ljust(width) for cell, width, right in cells).rstrip())
