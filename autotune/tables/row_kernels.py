"""The kernels that a row stands for. A plain row has one, and a row of the layer one for each step that it chose."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ..ops import Operation, Use, operations
from ..ops.layer_step.steps import ABSORB_UP_TO, RUNS, SWITCH, step_shapes, variant_of, without_replaced
from ..runtime.layer.signature import operation_of
from ..runtime.selection import Gpu
from ..runtime.signature import Shape
from ..spaces.space import Candidate, Space, load_space
from .format import Result, StepKernel


class RowKernel(NamedTuple):
    space: Space  # of its operation
    candidate: Candidate
    shape: Shape


RowKernels = Mapping[str, RowKernel]  # by step. A plain row's only step has the name of its operation.
Spaces = Mapping[str, Space]  # by operation


def load_spaces(ops: Sequence[Operation], additions: Sequence[Path] = ()) -> Spaces:
    """Of `ops`, and then of the operations that their rows run."""
    steps = operations(RUNS) if any(op.use is Use.LAYER for op in ops) else []
    return {name: load_space(op, additions) for name, op in {op.name: op for op in (*ops, *steps)}.items()}


def row_kernels(op: Operation, row: Result, spaces: Spaces, gpu: Gpu) -> RowKernels:
    """Raises LookupError, with the reason, if the spaces cannot build the row."""

    def resolved(name: str, stored: Result | StepKernel, shape: Shape, place: str = "") -> RowKernel:
        candidate = spaces[name].candidate(stored.variant, stored.config)
        if broken := spaces[name].broken_constraint(candidate, shape, gpu):
            raise LookupError(f"{candidate}{place} breaks its constraint {broken}")
        return RowKernel(spaces[name], candidate, shape)

    if op.use is not Use.LAYER:
        return {op.name: resolved(op.name, row, row.shape)}
    steps = row.steps or {}
    shapes = step_shapes(row.shape, without_replaced(steps))
    for step in steps.keys() - shapes.keys():
        raise LookupError(f"at those sizes the layer has no step named {step!r}")
    if row.variant == SWITCH and (steps or not 0 < row.config.get(ABSORB_UP_TO, 0) <= int(row.shape["q_len"])):
        raise LookupError(f"a switch has no steps, and its config needs an {ABSORB_UP_TO} from 1 to its q_len")
    if row.variant not in (SWITCH, variant_of(steps)):
        raise LookupError(f"its variant is {row.variant!r}, but its steps make it {variant_of(steps)}")
    return {
        step: resolved(operation_of(step, str(row.shape["weights"])), stored, shapes[step], f" of the step {step}")
        for step, stored in without_replaced(steps).items()
    }


def timed_shape(row: Result) -> Shape:
    """That of a row's times. A switch is timed at its limit."""
    is_switch = row.variant == SWITCH and ABSORB_UP_TO in row.config
    return {**row.shape, "q_len": row.config[ABSORB_UP_TO]} if is_switch else row.shape
