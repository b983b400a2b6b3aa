"""What can be checked with no GPU."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

from ..codegen.builder import Builder
from ..codegen.kernel import Kernel
from ..codegen.recipe import CompileError
from ..ops import Operation
from ..tables.format import Result, Table
from ..tables.row_kernels import Spaces, row_kernels
from ..tables.rows import build_row, compilers, freshness

FAILURES = ("broken", "wrong", "slower", "stale")
_DETAILS = {
    "ok": "",
    "stale": "its code has changed since it was measured; run `tilefit check --update` on that card",
    "unverified": "it was measured under {then}, and this is {now}; `tilefit check --update` measures it again",
}


class Finding(NamedTuple):
    row: Result
    status: str  # ok, updated, unverified, or one of FAILURES
    detail: str = ""
    kernels: Sequence[Kernel] = ()
    baseline_faster: bool = False  # the row lost ground to it, through no fault of its own


def check_static(op: Operation, table: Table, spaces: Spaces, builder: Builder) -> list[Finding]:
    """One finding for each row, in order."""
    gpu, findings, builds = table.gpu.as_gpu(), {}, {}
    for i, row in enumerate(table.rows):
        try:
            builds[i] = build_row(builder, op, row_kernels(op, row, spaces, gpu), gpu.arch)
        except LookupError as error:
            findings[i] = Finding(row, "broken", f"{error}; tune it again")
    return [findings.get(i) or _finding(row, builds[i]) for i, row in enumerate(table.rows)]


def _finding(row: Result, builds: Sequence[Future[Kernel]]) -> Finding:
    try:
        kernels = [build.result() for build in builds]
    except CompileError as error:
        return Finding(row, "broken", f"it does not compile: {error}")
    status = freshness(row, kernels)
    return Finding(row, status, _DETAILS[status].format(then=row.compiler, now=compilers(kernels)), kernels)
