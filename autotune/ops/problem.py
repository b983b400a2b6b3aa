"""What the gate and the timer ask of an operation: the functions of its `problem` module."""

import importlib
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol, cast

from torch import Tensor

from ..runtime.signature import Shape

Tensors = Mapping[str, Tensor]
Function = Callable[..., object]  # takes an operation's tensors by name, outputs included


class Expected(NamedTuple):
    """One output: the float32 answer, and how far each element may be from it."""

    value: Tensor
    tolerance: Tensor


class Problem(Protocol):
    def inputs(self, shape: Shape, device: str) -> Tensors:
        """Fresh random inputs, in the order of the public function's arguments."""

    def outputs(self, shape: Shape, device: str) -> Tensors:
        """Room for the results."""

    def expected(self, inputs: Tensors) -> Mapping[str, Expected]: ...

    def streamed(self, inputs: Tensors) -> Tensor:
        """The input whose reading is the least that any kernel must do."""

    def baseline(self, **tensors: Tensor) -> object:
        """What a user would call without tilefit."""

    def eager_baseline(self, *inputs: Tensor) -> Callable[[], object]:
        """The baseline with its views made ahead, and allocating its result, for timing the host."""

    def as_served(self, function: Function) -> Function:
        """The package's function, with the options that a server would pass."""


def problem(name: str) -> Problem:
    return cast(Problem, importlib.import_module(f"{__package__}.{name}.problem"))
