"""The calls that really reach a row's kernel. Dispatch gives a fallback those that its constraints decline."""

import bisect
from collections.abc import Sequence

from ..codegen.kernel import Kernel
from ..measure.reports import Probe
from ..ops import Operation
from ..runtime.plans import load_plan
from ..runtime.selection import Gpu
from ..runtime.signature import Shape
from .rows import probes

WALKED = 256  # sizes at the low end of an axis that are tried one by one; above them a bisection takes over


def _takes(op: Operation, kernel: Kernel, shape: Shape, gpu: Gpu) -> bool:
    return not load_plan(kernel.folder).broken_constraint(op.signature.dense_call(**shape), gpu)


def further_probes(op: Operation, kernel: Kernel, shape: Shape, gpu: Gpu) -> list[Probe]:
    """The other shapes that a row's own cubin serves."""
    return [Probe(kernel.folder, other) for other in op.also_serves(shape) if _takes(op, kernel, other, gpu)]


def served_probes(op: Operation, kernels: Sequence[Kernel], shape: Shape, lowest: Shape, gpu: Gpu) -> list[Probe]:
    """`probes` and `further_probes`, with the low end raised to the least call that the kernel takes."""

    def least(low: dict[str, int], axis: str) -> int:
        def takes(size: int) -> bool:
            return _takes(op, kernels[0], op.at_axes(shape, {**low, axis: size}), gpu)

        sizes = range(op.sizes(lowest)[axis], low[axis])
        return next(filter(takes, sizes[:WALKED]), None) or sizes.start + bisect.bisect_left(sizes, True, key=takes)

    low = op.sizes(shape)
    for axis in op.signature.axes:
        low[axis] = least(low, axis)
    return [*probes(op, kernels, shape, op.at_axes(shape, low)), *further_probes(op, kernels[0], shape, gpu)]
