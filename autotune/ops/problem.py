"""What the gate and the timer ask of an operation: the functions of its `problem` module.

A module may also define these, which the timer and the functions at the end of this file read:

  timing_inputs(shape, device, turn)  One set of the timer's rotation, where it should differ from the gate's inputs.
  TURNS                               How many kinds of set it has, as `turn % TURNS`. A rotation holds each as often.
  touched_bytes(shape, tensors)       What a set counts for in a rotation, where its tensors' sizes would mislead.
  KEEP_LAYOUT                         The names of tensors whose strides the gate must leave as they are.
"""

import importlib
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, Protocol, cast

from torch import Tensor

from ..runtime.signature import Shape
from . import OWN

Tensors = Mapping[str, Any]  # by the public function's keywords. What is not a tensor is passed on as it is.
Function = Callable[..., object]  # takes an operation's inputs and outputs by name


class Expected(NamedTuple):
    """One output: the float32 answer, and how far each element may be from it. An infinity must be met exactly."""

    value: Tensor
    tolerance: Tensor
    junk: Tensor | None = None  # where the output may hold anything. `value` is 0 there.

    def meant(self, result: Tensor) -> Tensor:
        return result if self.junk is None else result.masked_fill(self.junk, 0)


class Problem(Protocol):
    def inputs(self, shape: Shape, device: str) -> Tensors:
        """Fresh random inputs for the gate. It keeps the order of each tensor's strides."""

    def outputs(self, shape: Shape, device: str) -> Tensors:
        """Room for the results, the main one first."""

    def expected(self, inputs: Tensors) -> Mapping[str, Expected]: ...

    def streamed(self, shape: Shape, inputs: Tensors) -> Tensor:
        """The least that any kernel must read: the floor reads this many bytes from where this tensor starts."""

    def baseline(self, **tensors: Tensor) -> object:
        """What a user would call without tilefit. Only where the operation `has_library`."""

    def eager_baseline(self, **inputs: Tensor) -> Callable[[], object]:
        """The baseline with its views made ahead, and allocating its result, for timing the host. Likewise."""

    def as_served(self, function: Function) -> Function:
        """The package's function, with the options that a server would pass."""


def problem(name: str) -> Problem:
    if name in OWN:
        from .own_problem import OwnProblem  # which imports this module

        return OwnProblem(OWN[name])
    return cast(Problem, importlib.import_module(f"{__package__}.{name}.problem"))


def timing_inputs(case: Problem, shape: Shape, device: str, turn: int) -> Tensors:
    own: Callable[[Shape, str, int], Tensors] | None = getattr(case, "timing_inputs", None)
    return own(shape, device, turn) if own else case.inputs(shape, device)


def turns(case: Problem) -> int:
    return getattr(case, "TURNS", 1)


def kept_layouts(case: Problem) -> Collection[str]:
    return getattr(case, "KEEP_LAYOUT", ())
