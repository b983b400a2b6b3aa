"""What ties a stored row to code and to measurements: its fingerprint, the range that it serves, and its times."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Literal

from ..codegen.builder import Builder
from ..codegen.kernel import Kernel
from ..files import digest
from ..measure.reports import Probe, Race
from ..ops import Operation
from ..runtime.signature import Shape
from ..spaces.space import Candidate, Space
from .format import Result
from .row_kernels import RowKernel, RowKernels


def build_row(builder: Builder, op: Operation, kernels: RowKernels, arch: int) -> list[Future[Kernel]]:
    """All that a row's fingerprint covers: each of its kernels, followed by its heirs where it is `op`'s own."""
    return [
        builder.build(space, candidate, form, arch)
        for space, candidate, shape in kernels.values()
        for form in (shape, *(space.heirs(candidate, shape) if space.op.name == op.name else ()))
    ]


def build_forms(builder: Builder, space: Space, candidate: Candidate, shape: Shape, arch: int) -> list[Future[Kernel]]:
    """`build_row` for the plain row that a candidate would give."""
    return build_row(builder, space.op, {space.op.name: RowKernel(space, candidate, shape)}, arch)


def fingerprint(kernels: Iterable[Kernel]) -> str:
    return digest(*(kernel.fingerprint for kernel in kernels))


def compilers(kernels: Iterable[Kernel]) -> str:
    return " and ".join(sorted({kernel.compiler for kernel in kernels}))


def freshness(row: Result, kernels: Sequence[Kernel]) -> Literal["ok", "unverified", "stale"]:
    """Another compiler makes other bytes from the same source, so a mismatch then says nothing about the source."""
    if fingerprint(kernels) == row.fingerprint:
        return "ok"
    return "unverified" if row.compiler and row.compiler != compilers(kernels) else "stale"


def lowest_served(op: Operation, shape: Shape, others: Iterable[Shape]) -> Shape:
    """The smallest call that rounds up to `shape`, in a table that also has rows at `others`."""
    rivals, lowest = [op.sizes(other) for other in others if op.key(other) == op.key(shape)], {}
    for axis, size in op.sizes(shape).items():
        lowest[axis] = 1 + max((other[axis] for other in rivals if other[axis] < size), default=0)
        rivals = [other for other in rivals if other[axis] == size]
    return op.at_axes(shape, lowest)


def probes(op: Operation, kernels: Sequence[Kernel], shape: Shape, lowest: Shape) -> list[Probe]:
    """Both ends of a row's range in each kernel's form: the top on whole tensors, the bottom on slices."""
    ends = zip(kernels, (shape, *op.heirs(shape)), (lowest, *op.heirs(lowest)), strict=False)
    return [
        probe for kernel, top, low in ends for probe in (Probe(kernel.folder, top), Probe(kernel.folder, low, True))
    ]


def measured(row: Result, kernels: Sequence[Kernel], race: Race, position: int, error: float) -> Result:
    """`row` with the times of the kernel at `position` in `race`."""
    timing = race.kernels[position]
    return replace(
        row,
        time_us=round(timing.time_us, 2),
        spread_us=round(timing.spread_us, 2),
        chained_us=timing.chained_us and round(timing.chained_us, 2),
        baseline_us=round(race.baseline.time_us, 2),
        floor_us=round(race.floor_us, 2),
        error=float(f"{error:.2g}"),
        registers=kernels[0].registers if kernels else 0,
        spills=kernels[0].spills if kernels else 0,
        fingerprint=fingerprint(kernels),
        compiler=compilers(kernels),
    )
