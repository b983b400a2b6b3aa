"""What layer_prepare reads and writes, in the order of its plan's arguments."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Inputs(NamedTuple):
    qkv: Tensor  # [T, N], contiguous: q_a, which is normed in place, any padding, and the key's 576 channels
    q_norm: Tensor | None  # float32, like kv_norm
    kv_norm: Tensor
    frequencies: Tensor  # from `fixed_point`
    kv_cache: Tensor
    block_table: Tensor
    cu_seqlens: Tensor
    seq_lens: Tensor


class Expanded(NamedTuple):
    turns: Tensor  # [T, 64]: each token's cosines, then its sines
    spans: Tensor  # [passes, 2, B + 1]: gather_mla's cu_seqlens and starts
    heads: Tensor  # [T, H, V], for attention to fill. A row of no sequence is zeroed.


class Absorbed(NamedTuple):
    turns: Tensor
    sources: Tensor  # [B * q_len]: the token in each row of the even layout, or -1
    lengths: Tensor  # [B]: 0 for a sequence with no new token, and kv_len + 1 for one that broke a promise
    places: Tensor  # [T]: each token's row of the even layout, or -1


def fixed_point(frequencies: Sequence[float]) -> Tensor:
    """Each in radians, as (coarse + fine / 2^32) / 2^32 of a turn: each coarse part, then each fine one, all signed."""
    steps = [round(frequency / math.tau * 2**64) + 2**31 for frequency in frequencies]
    parts = [step >> 32 for step in steps] + [step % 2**32 - 2**31 for step in steps]
    return torch.tensor(parts, device="cpu").int()
