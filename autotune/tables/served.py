"""The calls that really reach a row's kernel. Dispatch gives a fallback those that its constraints decline."""

from collections.abc import Sequence

from ..codegen.kernel import Kernel
from ..measure.reports import Probe
from ..ops import Operation
from ..runtime.plans import load_plan
from ..runtime.selection import Gpu
from ..runtime.signature import Shape
from .rows import probes


def served_probes(op: Operation, kernels: Sequence[Kernel], shape: Shape, lowest: Shape, gpu: Gpu) -> list[Probe]:
    """`probes`, with the low end raised to the least call that the kernel takes."""
    plan, low = load_plan(kernels[0].folder), dict(shape)
    for axis in op.signature.axes:
        calls = ({**low, axis: size} for size in range(lowest[axis], shape[axis]))
        low = next((call for call in calls if not plan.broken_constraint(op.signature.dense_call(**call), gpu)), low)
    return probes(op, kernels, shape, low)
