"""MLA's RoPE in PyTorch."""

import torch
from torch import Tensor


def turned(x: Tensor, turns: Tensor, interleaved: bool) -> Tensor:
    """`turns` has 32 cosines and then 32 sines. Each channel stays in its place."""
    axis, (cos, sin) = -1 if interleaved else -2, turns.chunk(2, -1)
    a, b = x.float().unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    return torch.stack([a * cos - b * sin, b * cos + a * sin], axis).flatten(-2).to(x.dtype)
