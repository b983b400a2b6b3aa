"""Progress goes to stderr, and results to stdout or to a file that the user names."""

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from ..errors import UserError
from ..files import require_writable, writing


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def tell(*lines: str, sep: str = "\n") -> None:
    """Prints a result. What the terminal's encoding lacks is escaped, as it is on stderr."""
    encoding = sys.stdout.encoding or "utf-8"
    with writing(Path("standard output")):
        print(sep.join(lines).encode(encoding, "backslashreplace").decode(encoding), flush=True)


def print_json(value: object) -> None:
    tell(json.dumps(value, indent=1))


def print_columns(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Never wraps, so that a line can be searched for. Floats get two decimals."""
    lines = [header, *([f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    numeric = [any(isinstance(row[i], float) for row in rows) for i in range(len(header))]
    for line in lines:
        cells = zip(line, widths, numeric, strict=True)
        tell("  ".join(cell.rjust(width) if right else cell.ljust(width) for cell, width, right in cells).rstrip())


def require_output(path: Path) -> None:
    """Before the work, so that none is lost."""
    if not path.exists():
        require_writable(path.parent, f"Name another file than {path}.")
    elif path.is_dir() or not os.access(path, os.W_OK):
        raise UserError(f"{path} is {'a folder' if path.is_dir() else 'read-only'}. Name a file that can be written.")


def write_output(path: Path, text: str) -> None:
    """In place, because a CI runner may have mounted the file, and it may be a pipe."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with writing(path):
        path.write_text(text, encoding="utf-8", errors="backslashreplace")
