"""The inputs that pooling and scoring share, and their checks."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..arguments import ACTIVATIONS, checked_size, require_real
from ..tensors import require_tensor, strides
from .promises import Promises
from .sizes import MAX_HEAD_DIM, MAX_SIZE


class Request(NamedTuple):
    number: int
    rows: range  # its tokens, on the packed axis
    length: int  # with them


class Inputs(NamedTuple):
    x: Tensor  # packed: raw keys [T, D], or raw queries [T, heads, D]
    block_keys: Tensor
    cu_seqlens: Tensor
    seq_lens: Tensor
    norm_weight: Tensor
    cos: Tensor
    sin: Tensor

    def check(self, name: str, *leading: str) -> None:
        """`name` and `leading` are what the caller calls `x` and its other dimensions."""
        x, device = self.x, self.x.device
        require_tensor(name, x, ACTIVATIONS, device, (*leading, "head_dim"))
        if not (0 < (width := x.shape[-1]) <= MAX_HEAD_DIM and all(x.shape[1:]) and len(x) <= MAX_SIZE):
            raise ValueError(
                f"{name} must have up to {MAX_SIZE} tokens, each with at least one head of 1 to {MAX_HEAD_DIM} "
                f"channels, but its shape is {list(x.shape)}"
            )
        require_tensor("block_keys", self.block_keys, [x.dtype], device, ("batch", "blocks", width))
        batch = len(self.block_keys)
        require_tensor("cu_seqlens", self.cu_seqlens, [torch.int32], device, (batch + 1,))
        require_tensor("seq_lens", self.seq_lens, [torch.int32], device, (batch,))
        require_tensor("norm_weight", self.norm_weight, [x.dtype, torch.float32], device, (width,))
        tables = [batch] if self.cos.dim() > 2 else []
        require_tensor("cos", self.cos, [torch.float32], device, (*tables, "positions", "rot/2"))
        require_tensor("sin", self.sin, [torch.float32], device, self.cos.shape)
        if 2 * self.cos.shape[-1] > width:
            raise ValueError(
                f"cos has {self.cos.shape[-1]} angles a position, but {name} has only {width // 2} pairs of channels. "
                "Pass the first half of a table that holds each angle twice."
            )

    def longest(self, ratio: int) -> int:
        """The greatest length that has room for its finished blocks, and an angle for each token."""
        return min((self.block_keys.shape[1] + 1) * ratio - 1, self.cos.shape[-2], MAX_SIZE)

    def rotary_fields(self) -> tuple[bool, int, int, int, int, int]:
        """The end of a `Call`: whether norm_weight is float32, the pairs, and two strides of each table."""
        cos, sin = ((0, *strides(table))[-3:] for table in (self.cos, self.sin))
        return self.norm_weight.dtype == torch.float32, self.cos.shape[-1], cos[0], cos[1], sin[0], sin[1]

    def require(self, promises: Promises, longest: int) -> None:
        """This reads the lengths on the host, so only references use it, like `requests`."""
        promises.offsets.require_ascending(self.cu_seqlens, len(self.x))
        promises.lengths.require_at_most(self.seq_lens[self.cu_seqlens.diff() > 0], longest)

    def requests(self) -> Iterator[Request]:
        """Those that bring a token. One that is shorter than its new tokens is padding."""
        spans = pairwise(self.cu_seqlens.tolist())
        for number, ((first, last), length) in enumerate(zip(spans, self.seq_lens.tolist(), strict=True)):
            if 0 < last - first <= length:
                yield Request(number, range(first, last), length)


def checked_count(name: str, value: object) -> int:
    if not 1 <= (count := checked_size(name, value)) <= MAX_SIZE:
        raise ValueError(f"{name} must be from 1 to {MAX_SIZE}, but it is {count}")
    return count


def checked_eps(eps: Any) -> float:
    require_real("eps", eps)
    if eps < 0 or not eps < math.inf:
        raise ValueError(f"eps must be finite and not negative, but it is {eps}")
    return float(eps)


def checked_bound(max_seq_len: object) -> int:
    return MAX_SIZE if max_seq_len is None else checked_size("max_seq_len", max_seq_len)
