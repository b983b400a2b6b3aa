"""Lays a table's rows out in two dimensions: one axis runs across, and the others name the lines."""

from typing import NamedTuple

from ..ops import Operation
from ..runtime.signature import describe
from ..tables.format import Result


class Sheet(NamedTuple):
    """The rows of one key."""

    key: str
    axis: str
    lines: dict[str, dict[int, Result]]  # by the other axes' values, and then by this one's

    @property
    def sizes(self) -> list[int]:
        return sorted({size for line in self.lines.values() for size in line})

    @property
    def variants(self) -> list[str]:
        return sorted({row.variant for line in self.lines.values() for row in line.values()})


def sheets(op: Operation, rows: list[Result]) -> list[Sheet]:
    """The axis that runs across is the one that leaves the fewest lines, or else the later one."""
    by_key: dict[str, list[Result]] = {}
    for row in rows:
        by_key.setdefault(describe(op.key(row.shape)), []).append(row)
    return [
        min((_along(op, key, own, axis) for axis in reversed(op.signature.axes)), key=lambda sheet: len(sheet.lines))
        for key, own in by_key.items()
    ]


def _along(op: Operation, key: str, rows: list[Result], axis: str) -> Sheet:
    lines: dict[tuple[tuple[str, int], ...], dict[int, Result]] = {}
    for row in rows:
        others = op.sizes(row.shape)
        size = others.pop(axis)
        lines.setdefault(tuple(others.items()), {})[size] = row
    return Sheet(key, axis, {describe(dict(others)): lines[others] for others in sorted(lines)})
