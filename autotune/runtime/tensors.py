"""Checks and layout facts for tensors of any rank. Each error names the argument."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence

import torch
from torch import Tensor

from .plans import Run

ALIGNMENT = 16  # bytes; what vector loads and TMA need


def require_tensor(
    name: str,
    tensor: Tensor,
    dtypes: Collection[torch.dtype],
    device: torch.device,
    shape: Sequence[int | str],
    *,
    any_strides: bool = False,
) -> None:
    """A word in `shape` stands for any size. Without `any_strides` the last dimension must be contiguous."""
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise TypeError(
            f"{name} is of type {type(tensor).__name__}, which has no memory of its own. "
            "Pass the tensor inside it, from .wait() or .to_local()."
        )
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, not {tensor.dtype}")
    if tensor.device.type not in ("cpu", "cuda"):
        raise ValueError(f"{name} must be on the CPU or a CUDA device, not on {tensor.device}")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but the first argument is on {device}")
    wanted, found = f"[{', '.join(map(str, shape))}]", list(tensor.shape)
    if tensor.dim() != len(shape):
        dimensions = "1 dimension" if len(shape) == 1 else f"{len(shape)} dimensions"
        raise ValueError(f"{name} must have {dimensions}, {wanted}, but its shape is {found}")
    if any(isinstance(size, int) and size != real for size, real in zip(shape, found, strict=True)):
        raise ValueError(f"{name} must be {wanted}, but its shape is {found}")
    if not any_strides and tensor.numel() and shape and strides(tensor)[-1] != 1:
        raise ValueError(
            f"the last dimension of {name} must be contiguous, but its strides are {tensor.stride()}. "
            f"Pass {name}.contiguous()."
        )


def layout(tensor: Tensor) -> Hashable:
    """All that the checks here and the choice of a kernel depend on."""
    return type(tensor), tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() % ALIGNMENT


def layouts(*tensors: Tensor | None) -> Hashable:
    return tuple(tensor is None or layout(tensor) for tensor in tensors)


def strides(tensor: Tensor) -> tuple[int, ...]:
    """torch leaves the stride of a dimension of size 1 arbitrary. Here it steps just over the next dimension."""
    found, dense = [], 1
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
        found.append(stride if size > 1 else dense)
        dense = found[-1] * size
    return tuple(reversed(found))


def rows_are_aligned(tensor: Tensor) -> bool:
    """Whether every row, along the contiguous last dimension, starts and ends on a 16-byte boundary."""
    steps = (*strides(tensor)[:-1], tensor.shape[-1])
    return tensor.data_ptr() % ALIGNMENT == 0 and all(step * tensor.itemsize % ALIGNMENT == 0 for step in steps)


def require_no_self_overlap(name: str, tensor: Tensor) -> None:
    """Each dimension of an output must step over all those with a smaller stride."""
    reach = tensor.itemsize
    for step, size in sorted(_steps(tensor)) if tensor.numel() else ():
        if step < reach:
            raise ValueError(f"the rows of {name} overlap: its strides are {tensor.stride()}. Pass a separate tensor.")
        reach += step * (size - 1)


def overlap_check(tensors: Mapping[str, Tensor | None], outputs: Collection[str]) -> Callable[..., None]:
    """A quick check that no output shares memory with another tensor, as blocks write while others still read.

    It serves any tensors laid out like these, passed in this order. Different columns of one buffer are fine.
    """
    names = list(tensors)
    spans = {i: _span(tensor) for i, tensor in enumerate(tensors.values()) if tensor is not None and tensor.numel()}
    written = [i for i in spans if names[i] in outputs]
    pairs = [(i, j, -spans[j], spans[i]) for i in written for j in spans if j < i or j not in written]

    def check(*given: Tensor) -> None:
        addresses = {i: given[i].data_ptr() for i in spans}
        for i, j, low, high in pairs:
            if low < addresses[j] - addresses[i] < high and not _interleave(given[i], given[j]):
                raise ValueError(f"{names[i]} shares memory with {names[j]}. Pass a separate tensor.")

    return check if pairs else lambda *_: None


def only_if_apart(run: Run, tensors: Mapping[str, Tensor | None], outputs: Collection[str]) -> Run:
    """`run` behind `overlap_check`, or as it is where the caller gave no output."""
    if all(tensors[name] is None for name in outputs):
        return run
    require_apart = overlap_check(tensors, outputs)

    def run_if_apart(*arguments: object) -> None:
        require_apart(*arguments)
        run(*arguments)

    return run_if_apart


def _steps(tensor: Tensor) -> list[tuple[int, int]]:
    """The stride in bytes and the size of each dimension that has more than one element."""
    dimensions = zip(tensor.stride(), tensor.shape, strict=True)
    return [(stride * tensor.itemsize, size) for stride, size in dimensions if size > 1]


def _span(tensor: Tensor, period: int = 0) -> int:
    """Bytes from the first element to the end of the last, leaving out steps that are whole periods."""
    return tensor.itemsize + sum(step * (size - 1) for step, size in _steps(tensor) if not period or step % period)


def _interleave(first: Tensor, second: Tensor) -> bool:
    """Whether, for some stride as the period, the two keep to different parts of every period."""
    gap = second.data_ptr() - first.data_ptr()
    periods = {step for step, _ in _steps(first) + _steps(second) if step}
    return any(_span(first, period) <= gap % period <= period - _span(second, period) for period in periods)
