"""How the rows of two results folders differ."""

from collections.abc import Iterator
from typing import NamedTuple

from ..ops import Operation
from .format import Result
from .store import Results

REGRESSIONS = ("slower", "went")


class Change(NamedTuple):
    gpu: str  # its slug
    op: str
    status: str  # faster, slower, came, went or same
    old: Result | None
    new: Result | None

    @property
    def row(self) -> Result:
        return next(filter(None, (self.new, self.old)))

    @property
    def new_steps(self) -> list[str]:
        """Those whose kernel differs between the two rows."""
        before, after = (self.old.steps or {}, self.new.steps or {}) if self.old and self.new else ({}, {})
        return [step for step in before | after if before.get(step) != after.get(step)]


def changes(op: Operation, old: Results, new: Results, tolerance: float) -> Iterator[Change]:
    """One for each row of either folder, in order. Two rows are the same one if they serve the same calls."""
    before, after = (
        {(slug, op.order(row.shape)): row for slug, table in results.tables(op).items() for row in table.rows}
        for results in (old, new)
    )
    for place in sorted(before.keys() | after.keys()):
        pair = before.get(place), after.get(place)
        yield Change(place[0], op.name, _status(*pair, tolerance), *pair)


def _status(old: Result | None, new: Result | None, tolerance: float) -> str:
    if old is None or new is None:
        return "went" if old else "came"
    rise = round(new.time_us / old.time_us - 1, 9)  # so that exactly the tolerance is within it
    return "slower" if rise > tolerance else "faster" if rise < -tolerance else "same"
