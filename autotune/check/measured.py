"""Verifies and times a row again on the GPU."""

import itertools

from ..measure.reports import Failure, Host, TooLarge
from ..measure.row_judge import RowJudge
from ..ops import Operation
from ..tables.format import Result, Table
from ..tables.store import Results
from .static import Finding

ATTEMPTS = 2  # a row is slower only if it is so every time


def slowdown(stored: Result, now: Result, *, has_library: bool = True) -> float:
    """The lesser of the rise in time and the rise relative to the baseline.

    Cards of one model differ, and so does the baseline's choice of kernel on them. Neither is a regression of ours.
    A vendor's row is the baseline itself. With no library the baseline is our Triton code, which excuses no Triton row.
    """
    if stored.backend == "vendor":
        return 0
    excuse = now.baseline_us / stored.baseline_us if has_library or stored.backend != "triton" else 1
    return now.time_us / stored.time_us / max(excuse, 1) - 1


def check_on_gpu(op: Operation, table: Table, static: Finding, judge: RowJudge, tolerance: float) -> Finding:
    """The finding's row holds the new measurements, unless it failed."""
    row = static.row
    if static.status == "broken":
        return static
    try:
        for answer in itertools.islice(judge.measurements(op, table, row, static.kernels), ATTEMPTS):
            if isinstance(answer, Failure):
                return Finding(row, "wrong", answer.reason)
            now = answer
            if (rise := slowdown(row, now, has_library=op.has_library)) <= tolerance:
                return _passed(op, static, now, tolerance)
    except TooLarge as problem:
        return Finding(row, "broken", f"{problem}; free the GPU, and check again")
    return Finding(
        row,
        "slower",
        f"by {rise:.1%}: {now.time_us} us against {op.baseline}'s {now.baseline_us}, where the table "
        f"has {row.time_us} against {row.baseline_us}; tune it again",
    )


def _passed(op: Operation, static: Finding, now: Result, tolerance: float) -> Finding:
    """Says so where the baseline gained on a row that is itself no slower."""
    stored = static.row
    gain = stored.baseline_us / now.baseline_us
    if stored.backend == "vendor" or min(gain, gain * now.time_us / stored.time_us) <= 1 + tolerance:
        return static._replace(row=now)
    news = f"{op.baseline} got faster, from {stored.baseline_us} to {now.baseline_us} us, and this takes {now.time_us}"
    advice = "tune it again" if now.baseline_us < now.time_us else ""
    return static._replace(row=now, detail="; ".join(filter(None, [static.detail, news, advice])), baseline_faster=True)


def store_update(results: Results, op: Operation, host: Host, finding: Finding) -> Finding:
    """Saves the new measurements of a row that passed on the GPU and lacked only a current fingerprint."""
    new = finding.row
    if finding.status not in ("stale", "unverified"):
        return finding

    def same(row: Result) -> bool:
        return (row.shape, row.variant, row.config, row.steps) == (new.shape, new.variant, new.config, new.steps)

    results.update(op, *host, lambda rows: [new if same(row) else row for row in rows])
    return finding._replace(status="updated", detail=f"{new.time_us} us against {op.baseline}'s {new.baseline_us}")
