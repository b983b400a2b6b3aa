"""What can be checked with no GPU."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

from ..codegen.builder import Builder
from ..codegen.kernel import Kernel
from ..codegen.recipe import CompileError
from ..spaces.space import Space
from ..tables.format import Result, Table
from ..tables.rows import build_forms, compilers, freshness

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


def check_static(space: Space, table: Table, builder: Builder) -> list[Finding]:
    """One finding for each row, in order."""
    gpu, findings, builds = table.gpu.as_gpu(), {}, {}
    for i, row in enumerate(table.rows):
        try:
            candidate = space.candidate(row.variant, row.config)
        except LookupError as error:
            findings[i] = Finding(row, "broken", f"{error}; tune it again")
            continue
        if broken := space.broken_constraint(candidate, row.shape, gpu):
            findings[i] = Finding(row, "broken", f"{candidate} breaks its constraint {broken}; tune it again")
        else:
            builds[i] = build_forms(builder, space, candidate, row.shape, gpu.arch)
    return [findings.get(i) or finding_of(row, builds[i]) for i, row in enumerate(table.rows)]


def finding_of(row: Result, builds: Sequence[Future[Kernel]]) -> Finding:
    try:
        kernels = [build.result() for build in builds]
    except CompileError as error:
        return Finding(row, "broken", f"it does not compile: {error}")
    status = freshness(row, kernels)
    return Finding(row, status, _DETAILS[status].format(then=row.compiler, now=compilers(kernels)), kernels)
