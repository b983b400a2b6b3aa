"""Real tensors, as programs take them. Each error names the argument."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .symbols import Number, Trace
from .views import ALIGNMENT, TORCH_NAMES, Memory, View

# Checked here, because as a requirement it would make pip replace a server's torch.
if torch.__version__ < "2.11.0.dev0":
    raise ImportError(f"these kernels need torch 2.11 or later, and this is {torch.__version__}. Use a newer torch.")

DTYPES: dict[str, torch.dtype] = {name: getattr(torch, names[0]) for name, names in TORCH_NAMES.items()}
DTYPE_NAMES = {getattr(torch, spelling): name for name, names in TORCH_NAMES.items() for spelling in names}
ACTIVATIONS = (torch.bfloat16, torch.float16)


def require_tensor(name: str, value: object, *, optional: bool = False) -> None:
    if not (isinstance(value, Tensor) or (optional and value is None)):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(value).__name__}")


def require_own_memory(name: str, tensor: Tensor, device: torch.device) -> None:
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise TypeError(
            f"{name} is of type {type(tensor).__name__}, which has no memory of its own. "
            "Pass the tensor inside it, from .wait() or .to_local()."
        )
    if tensor.device.type not in ("cpu", "cuda"):
        raise ValueError(f"{name} must be on the CPU or a CUDA device, not on {tensor.device}")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but the first argument is on {device}")


def pair_parts(name: str, value: Any) -> tuple[Tensor, Tensor]:
    is_list = isinstance(value, tuple | list)
    if is_list and len(value) == 2 and isinstance(value[0], Tensor) and isinstance(value[1], Tensor):
        return value[0], value[1]
    found = f"({', '.join(type(part).__name__ for part in value)})" if is_list else type(value).__name__
    raise TypeError(f"{name} must be a torch.Tensor, or a pair of them with the RoPE channels apart, not {found}")


def view_of(
    tensor: Tensor, late: Number = None, address: Number = None, numbers: Iterator[Number] | None = None
) -> View:
    """`late` and `address` are it in a run. `numbers` has its shape and then its strides, unless those never change."""
    memory = Memory(DTYPE_NAMES.get(tensor.dtype, ""), str(tensor.dtype), tensor.data_ptr() % ALIGNMENT, address, late)
    shape, stride = (tuple(next(numbers) if numbers else n for n in part) for part in (tensor.shape, tensor.stride()))
    memory.whole = View(memory, shape, stride)
    return memory.whole


def window(tensor: Tensor, dtype: torch.dtype | None, shape: Sequence[int], strides: Sequence[int], at: int) -> Tensor:
    """The tensor of a View. With a `dtype`, `tensor` is bytes."""
    typed = tensor.view(dtype) if dtype else tensor.detach()
    return typed.as_strided(shape, strides, typed.storage_offset() + at)


def keep_apart(trace: Trace, views: Mapping[str, View], may_be: Mapping[str, Sequence[str]]) -> None:
    """Each run checks that the outputs, which `may_be` names, share no memory with another tensor.

    Blocks write while others still read. Different columns of one buffer are fine.
    """
    filled = {name: view for name, view in views.items() if not view.is_empty}
    for i, (name, out) in enumerate(filled.items()):
        for j, (other, view) in enumerate(filled.items()):
            if name in may_be and (j < i or other not in may_be):
                is_alike = other in may_be[name] and _layout(out) == _layout(view)
                trace.write(
                    "if {} < (gap := {} - {}) < {} and (gap or {}): {}({}, {}, {}, {})",
                    *(-view.span, view.address, out.address, out.span, not is_alike),
                    *(_require_interleaved, name, out.memory.tensor, other, view.memory.tensor),
                )


def _layout(view: View) -> tuple[Any, ...]:
    return view.itemsize, view.shape, view.strides


def _require_interleaved(name: str, first: Tensor, other: str, second: Tensor) -> None:
    """That, for some stride as the period, the two keep to different parts of every period."""
    gap, steps = second.data_ptr() - first.data_ptr(), [_steps(first), _steps(second)]
    for period in {step for own in steps for step, _ in own if step}:
        reach = [sum(step * (size - 1) for step, size in own if step % period) for own in steps]
        if reach[0] + first.itemsize <= gap % period <= period - reach[1] - second.itemsize:
            return
    raise ValueError(f"{name} shares memory with {other}. Pass a separate tensor.")


def _steps(tensor: Tensor) -> list[tuple[int, int]]:
    """The stride in bytes and the size of each dimension that has more than one element."""
    dimensions = zip(tensor.stride(), tensor.shape, strict=True)
    return [(stride * tensor.itemsize, size) for stride, size in dimensions if size > 1]
