"""The accuracy gate. No kernel is timed before it passes."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ..ops.problem import Expected, Function, Problem, Tensors, kept_layouts
from ..runtime.signature import Shape

GUARD_BYTES = 4096
POISON = 0xFF  # in every byte: NaN as any float, -1 as any integer


class Wrong(Exception):
    """A kernel failed the gate."""


class Question(NamedTuple):
    """Inputs and their answers. A kernel only ever sees copies, so one question can be put to many."""

    inputs: Tensors
    expected: Mapping[str, Expected]


def bits(tensor: Tensor) -> Tensor:
    """As integers of the same width, which any strides allow and which compare even where the floats are NaN."""
    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize])


def poison(tensor: Tensor) -> Tensor:
    bits(tensor).fill_(-1)
    return tensor


def _strides(like: Tensor, gap: int) -> list[int]:
    """Dense and in the order of `like`'s, but for `gap` elements after each innermost row."""
    strides, step = [0] * like.dim(), 1
    inward = sorted(range(like.dim()), key=lambda axis: (like.stride(axis), -axis))
    for axis in inward:
        strides[axis], step = step, step * like.shape[axis] + (gap if axis == inward[0] else 0)
    return strides


class Guarded:
    """A tensor in the middle of poison. With `gaps`, poison also lies between its rows, as in a slice."""

    def __init__(self, like: Tensor, gaps: bool, *, keep_layout: bool = False) -> None:
        guard, gap = GUARD_BYTES // like.itemsize, 16 // like.itemsize if gaps else 0
        strides = like.stride() if keep_layout else _strides(like, gap)
        span = 1 + sum((size - 1) * stride for size, stride in zip(like.shape, strides, strict=True))
        self.storage = poison(like.new_empty(max(span, 0) + 2 * guard))
        self.tensor = self.storage.as_strided(like.shape, strides, guard)

    def is_intact(self) -> Tensor:
        """Whether the poison around the tensor is untouched. This wipes the tensor itself."""
        poison(self.tensor)
        return self.storage.view(torch.uint8).amin() == POISON


def same_bits(first: Tensor, second: Tensor) -> Tensor:
    return (bits(first) == bits(second)).all()


def pose(problem: Problem, shape: Shape, device: str) -> Question:
    inputs = problem.inputs(shape, device)
    return Question(inputs, problem.expected(inputs))


def verify(
    problem: Problem,
    function: Function,
    shape: Shape,
    device: str,
    *,
    gaps: bool = False,
    question: Question | None = None,
) -> float:
    """Runs `function` with its default options and then as served. Gives the largest relative L2 error of an output.

    The inputs are fresh unless a `question` is given. Raises Wrong with the first fault.
    """

    def guarded(name: str, like: Tensor) -> Guarded:
        return Guarded(like, gaps, keep_layout=name in kept_layouts(problem))

    originals, expected = question or pose(problem, shape, device)
    updated = {name: originals[name] for name in expected.keys() & originals}  # the call both reads and writes them
    read = {name: one for name, one in originals.items() if isinstance(one, Tensor) and name not in updated}
    copies = {name: guarded(name, one).tensor.copy_(one) for name, one in read.items()}
    runs = []
    # A kernel that adds into its output, or skips some of it, fails on either fill.
    for call, fill in ((function, torch.nan), (problem.as_served(function), 3.0)):
        outputs = {
            name: guarded(name, tensor) for name, tensor in {**problem.outputs(shape, device), **updated}.items()
        }
        tensors = {name: output.tensor for name, output in outputs.items()}
        for name, tensor in tensors.items():
            if name in updated:
                tensor.copy_(updated[name])
            elif tensor.is_floating_point() or fill == 3:  # as poison, an integer is -1
                tensor.fill_(fill)
        call(**{**originals, **copies, **tensors})
        runs.append({name: answer.meant(tensors[name].clone()) for name, answer in expected.items()})
        for name, output in outputs.items():
            if not output.is_intact():
                raise Wrong(f"it wrote outside {name}")
    for name, tensor in copies.items():
        if not same_bits(tensor, originals[name]):
            raise Wrong(f"it changed its input {name}")
    error = max(checked_error(name, runs[0][name], one, keeps_nan=name in updated) for name, one in expected.items())
    for name in expected:
        if not same_bits(runs[0][name], runs[1][name]):
            raise Wrong(f"two runs gave different bits in {name}")
    return error


def _distance(result: Tensor, value: Tensor) -> Tensor:
    """It is 0 where an infinity is met."""
    own = result.to(value.dtype, copy=True)
    is_met = own == value
    return own.sub_(value).abs_().masked_fill_(is_met, 0)


def _share(distance: Tensor, value: Tensor) -> float:
    scale = value.nan_to_num(posinf=0, neginf=0).norm().clamp_min(torch.finfo(torch.float32).tiny)
    return float(distance.norm() / scale)


def relative_error(result: Tensor, value: Tensor) -> float:
    """In the L2 norm, leaving out the infinities that are met."""
    return _share(_distance(result, value), value)


def checked_error(name: str, result: Tensor, expected: Expected, *, keeps_nan: bool = False) -> float:
    """Bounds every element, because one wrong number vanishes in an average.

    A NaN is always wrong, except that a tensor which `keeps_nan` must still have those that are expected.
    """
    distance = _distance(result, expected.value)
    if keeps_nan:
        distance.masked_fill_(result.float().isnan() & expected.value.isnan(), 0)
    is_right = distance <= torch.where(expected.value.isinf(), 0, expected.tolerance)
    if not is_right.all():
        bad = ~is_right
        first = tuple(bad.nonzero()[0].tolist())
        raise Wrong(
            f"{int(bad.sum())} of {bad.numel()} values are wrong: {name}{list(first)} is {result[first].item():.6g}, "
            f"not {expected.value[first].item():.6g}"
        )
    return _share(distance, expected.value)
