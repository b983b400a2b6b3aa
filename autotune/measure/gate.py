"""The accuracy gate. No kernel is timed before it passes."""

import torch
from torch import Tensor

from ..ops.problem import Expected, Function, Problem
from ..runtime.signature import Shape

GUARD_BYTES = 4096
POISON = 0xFF  # in every byte: NaN as any float, -1 as any integer


class Wrong(Exception):
    """A kernel failed the gate."""


def poison(tensor: Tensor) -> Tensor:
    tensor.view(torch.uint8).fill_(POISON)
    return tensor


class Guarded:
    """A tensor in the middle of poison. With `gaps`, poison also lies between its rows, as in a slice."""

    def __init__(self, like: Tensor, gaps: bool) -> None:
        *outer, width = like.shape
        guard, gap = GUARD_BYTES // like.itemsize, 16 // like.itemsize if gaps else 0
        self.storage = poison(like.new_empty(like.numel() // width * (width + gap) + 2 * guard))
        self.tensor = self.storage[guard:-guard].view(*outer, width + gap)[..., :width]

    def is_intact(self) -> Tensor:
        """Whether the poison around the tensor is untouched. This wipes the tensor itself."""
        poison(self.tensor)
        return self.storage.view(torch.uint8).amin() == POISON


def same_bits(first: Tensor, second: Tensor) -> Tensor:
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32}[first.itemsize]
    return (first.view(bits) == second.view(bits)).all()


def verify(problem: Problem, function: Function, shape: Shape, device: str, *, gaps: bool = False) -> float:
    """Runs `function` on fresh inputs, with its default options and then as served. Gives its relative L2 error.

    Raises Wrong with the first fault.
    """
    originals = problem.inputs(shape, device)
    expected = problem.expected(originals)
    inputs = {name: Guarded(tensor, gaps).tensor.copy_(tensor) for name, tensor in originals.items()}
    runs = []
    # A kernel that adds into its output, or skips some of it, fails on either fill.
    for call, fill in ((function, torch.nan), (problem.as_served(function), 3.0)):
        outputs = {name: Guarded(tensor, gaps) for name, tensor in problem.outputs(shape, device).items()}
        tensors = {name: output.tensor for name, output in outputs.items()}
        for tensor in tensors.values():
            if tensor.is_floating_point():
                tensor.fill_(fill)
        call(**inputs, **tensors)
        runs.append({name: tensor.clone() for name, tensor in tensors.items()})
        for name, output in outputs.items():
            if not output.is_intact():
                raise Wrong(f"it wrote outside {name}")
    for name, tensor in inputs.items():
        if not same_bits(tensor, originals[name]):
            raise Wrong(f"it changed its input {name}")
    error = max(_error(name, runs[0][name], answer) for name, answer in expected.items())
    for name in expected:
        if not same_bits(runs[0][name], runs[1][name]):
            raise Wrong(f"two runs gave different bits in {name}")
    return error


def _error(name: str, result: Tensor, expected: Expected) -> float:
    """Bounds every element, because one wrong number vanishes in an average."""
    difference = result.float() - expected.value
    bad = ~(difference.abs() <= expected.tolerance)
    if count := int(bad.sum()):
        first = tuple(bad.nonzero()[0].tolist())
        raise Wrong(
            f"{count} of {bad.numel()} values are wrong: {name}{list(first)} is {result[first].item():.6g}, "
            f"not {expected.value[first].item():.6g}"
        )
    return float(difference.norm() / expected.value.norm())
