"""Checks the rows of the whole layer, each of which names the kernels of several operations."""

from collections.abc import Mapping

from ..codegen.builder import Builder
from ..errors import UserError
from ..measure.layer_judge import LayerJudge
from ..measure.reports import Failure, TooLarge
from ..ops.layer_step import OPERATION
from ..spaces.space import Space
from ..tables.arrangements import arrangement_of, build_steps
from ..tables.format import Table
from .measured import timed_again
from .static import Finding, finding_of


def check_layer_static(spaces: Mapping[str, Space], table: Table, builder: Builder) -> list[Finding]:
    """One finding for each row, in order."""
    gpu, findings, builds = table.gpu.as_gpu(), {}, {}
    for i, row in enumerate(table.rows):
        try:
            builds[i] = build_steps(builder, spaces, arrangement_of(row, spaces, gpu), row.shape, gpu.arch)
        except LookupError as error:
            findings[i] = Finding(row, "broken", f"{error}; tune it again")
    return [findings.get(i) or finding_of(row, list(builds[i].values())) for i, row in enumerate(table.rows)]


def check_layer_on_gpu(static: Finding, judge: LayerJudge, tolerance: float) -> Finding:
    """Each kernel passes its own gate, and then the layer is verified and timed."""
    if static.status == "broken":
        return static
    row, arrangement = static.row, arrangement_of(static.row, judge.spaces, judge.gpu)
    for step, candidate in arrangement.items():
        if isinstance(fault := judge.fault(row.shape, step, candidate), Failure):
            return Finding(row, "wrong", f"its step {step} is {fault.reason}")
    try:
        return timed_again(OPERATION, static, lambda: judge.measure(row, arrangement), tolerance)
    except TooLarge as problem:
        return Finding(row, "broken", f"{problem}; free the GPU, and check again")
    except UserError as error:
        return Finding(row, "broken", " ".join(str(error).split()))
