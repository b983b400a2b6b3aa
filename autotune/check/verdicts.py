"""What a run of `check` found, for each of its outputs to read."""

import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..ops import Operation
from ..runtime.signature import Shape, describe
from ..tables.format import Result, Table, as_json
from ..tables.searched import owner_of
from .static import FAILURES, Finding


class Verdict(NamedTuple):
    gpu: str  # its slug
    op: Operation
    table: Table
    stored: Result
    finding: Finding

    @property
    def subject(self) -> str:
        return f"{self.gpu}/{self.op.name}"

    @property
    def searched_shape(self) -> Shape:
        """What to tune, to decide this row again. An edge is measured along with its searched row."""
        return owner_of(self.op, self.stored, self.table.rows).shape

    def as_json(self) -> dict[str, Any]:
        finding = self.finding
        return as_json(finding.row) | {
            "gpu": self.gpu,
            "op": self.op.name,
            "status": finding.status,
            "detail": finding.detail,
            "baseline_faster": finding.baseline_faster,
        }


@dataclass
class Verdicts:
    static: bool
    allow_stale: bool
    tune_flags: Sequence[str]  # those of this run that `tune` needs too
    rows: list[Verdict] = field(default_factory=list)

    def fails(self, verdict: Verdict) -> bool:
        status = verdict.finding.status
        return status in FAILURES and not (self.allow_stale and status == "stale")

    @property
    def failed(self) -> bool:
        return any(map(self.fails, self.rows))

    @property
    def inconclusive(self) -> bool:
        """A static check knows nothing about an unverified row. The vendor's rows have no code, and prove nothing."""
        unverified = [verdict.finding.status == "unverified" for verdict in self.rows if verdict.stored.compiler]
        return self.static and any(unverified) and (all(unverified) or not self.allow_stale)

    @property
    def passed(self) -> bool:
        return not (self.failed or self.inconclusive)

    @property
    def counts(self) -> Counter[str]:
        return Counter(verdict.finding.status for verdict in self.rows)

    @property
    def headline(self) -> str:
        tally = ", ".join(f"{count} {status}" for status, count in self.counts.most_common())
        outcome = "Passed" if self.passed else "Failed" if self.failed else "Inconclusive"
        return f"{outcome}: {tally}{' (static: nothing was run)' if self.static else ''}."

    def commands(self) -> dict[str, list[str]]:
        """For each card, those that tune its failed and stale rows again, and no others."""
        shapes: dict[tuple[str, str], dict[str, None]] = {}
        for verdict in self.rows:
            if verdict.finding.status in FAILURES:
                shapes.setdefault((verdict.gpu, verdict.op.name), {})[describe(verdict.searched_shape)] = None
        commands: dict[str, list[str]] = {}
        for (gpu, op), texts in shapes.items():
            words = ["tilefit", "tune", op, "--redo", *self.tune_flags, *(f"--shape={text}" for text in texts)]
            commands.setdefault(gpu, []).append(shlex.join(words))
        return commands
