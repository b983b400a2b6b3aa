"""The argument checks of mla_prefill, and the call that its kernels are told."""

from typing import Any

import torch
from torch import Tensor

from ..arguments import ACTIVATIONS, DTYPE_NAMES
from ..cache.checks import FP8_CACHES, check_scalar
from ..cache.layout import ROPE
from ..selection import NotTunedError
from ..signature import MAX_POSITIONS
from ..tensors import require_tensor, rows_are_aligned, strides
from .signature import VALUE_WIDTHS, Call

SCALES = ("q_scale", "k_scale", "v_scale")


def output_dtype(q: Tensor) -> torch.dtype:
    return torch.bfloat16 if q.dtype in FP8_CACHES else q.dtype


def check_inputs(
    q: Tensor, k: Tensor, k_rope: Tensor | None, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor
) -> None:
    require_tensor("q", q, (*ACTIVATIONS, *FP8_CACHES), q.device, ("tokens", "heads", "head_dim"))
    dtypes, (_, heads, width) = FP8_CACHES if q.dtype in FP8_CACHES else (q.dtype,), q.shape
    if k_rope is None:
        require_tensor("k", k, dtypes, q.device, ("keys", heads, width))
    elif width < ROPE:
        raise ValueError(f"k is a pair, so q must end in {ROPE} RoPE channels, but it is {width} wide")
    else:
        require_tensor("k[0]", k, dtypes, q.device, ("keys", heads, width - ROPE))
        require_tensor("k[1]", k_rope, dtypes, q.device, (len(k), 1, ROPE) if k_rope.dim() == 3 else (len(k), ROPE))
    require_tensor("v", v, dtypes, q.device, (len(k), heads, "v_head_dim"))
    require_tensor("cu_seqlens_q", cu_seqlens_q, [torch.int32], q.device, ("batch + 1",))
    if not len(cu_seqlens_q):
        raise ValueError("cu_seqlens_q is empty. Pass one offset more than there are sequences, starting at 0.")
    require_tensor("cu_seqlens_k", cu_seqlens_k, [torch.int32], q.device, cu_seqlens_q.shape)


def check_scales(q: Tensor, scales: tuple[Any, ...]) -> None:
    for name, scale in zip(SCALES, scales, strict=True):
        if q.dtype in FP8_CACHES and scale is None:
            raise ValueError(f"q is e4m3 ({q.dtype}), so the call needs {name}. Pass 1.0 if it is not scaled.")
        if q.dtype not in FP8_CACHES and scale is not None:
            raise ValueError(f"{name} is only for e4m3 inputs, but q is {q.dtype}. Leave it out.")
        if isinstance(scale, Tensor):
            check_scalar(name, scale, q.device)


def describe_call(
    q: Tensor, k: Tensor, k_rope: Tensor | None, v: Tensor, cu_seqlens_q: Tensor, scales: tuple[Any, ...],
    out: Tensor, lse: Tensor, q_len: int, causal: bool,
) -> Call:  # fmt: skip
    (tokens, heads, head_dim), (keys, _, v_head_dim), batch = q.shape, v.shape, len(cu_seqlens_q) - 1
    if VALUE_WIDTHS.get(head_dim) != v_head_dim:
        raise NotTunedError(
            f"mla_prefill has GPU kernels for head sizes {' and '.join(f'{a}/{b}' for a, b in VALUE_WIDTHS.items())}, "
            f"but q and v have {head_dim}/{v_head_dim}. Pad q, k and v with zeros up to one of those."
        )
    rope = (head_dim - ROPE, *strides(k)[:2]) if k_rope is None else (0, strides(k_rope)[0], 0)
    return Call._make((
        heads, batch, q_len, heads * batch, min(tokens, MAX_POSITIONS), min(keys, MAX_POSITIONS), head_dim, v_head_dim,
        DTYPE_NAMES[out.dtype], DTYPE_NAMES[q.dtype], q.itemsize, causal,
        all(rows_are_aligned(one) for one in (q, k, k_rope, v, out) if one is not None),
        *(isinstance(scale, Tensor) for scale in scales), rope[0],
        *strides(q)[:2], *strides(k)[:2], *rope[1:], *strides(v)[:2], *strides(out)[:2], *strides(lse),
    ))  # fmt: skip
