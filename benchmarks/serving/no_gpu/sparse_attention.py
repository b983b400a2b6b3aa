"""Stands in for the kernels of vLLM's own sparse MLA on Hopper: DeepGEMM's logits, the top-k and FlashMLA."""

import itertools
import sys
import types
from typing import Any

import torch
from torch import Tensor

from .attention import attend, rows_of
from .graphs import kernel
from .operators import E4M3, serves


def index_keys(cache: Tensor, pages: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """As bytes. A page has all its keys, and then all their scales."""
    size = cache.shape[1]
    keys, scales = cache.flatten(1).split([size * 128, size * 4], 1)
    return rows_of(keys.unflatten(1, (size, 128)), pages, 0, length), rows_of(
        scales.unflatten(1, (size, 4)), pages, 0, length
    )


def widened(rows: Tensor) -> Tensor:
    """Rows of 656 bytes hold an e4m3 latent, its four scales, and RoPE's channels in bf16."""
    latent, scales, rope = (part.contiguous() for part in rows.view(torch.uint8).split([512, 16, 128], -1))
    latent = latent.view(E4M3).float() * scales.view(torch.float32).repeat_interleave(128, -1)
    return torch.cat([latent, rope.view(torch.bfloat16)], -1)


@serves("_C_cache_ops")
def cp_gather_indexer_k_quant_cache(
    cache: Tensor, keys: Tensor, scales: Tensor, table: Tensor, offsets: Tensor
) -> None:
    for pages, (first, end) in zip(table, itertools.pairwise(offsets.tolist()), strict=True):
        keys.view(torch.uint8)[first:end], scales.view(torch.uint8)[first:end] = index_keys(cache, pages, end - first)


@serves("_C_cache_ops")
def cp_gather_and_upconvert_fp8_kv_cache(
    cache: Tensor, out: Tensor, table: Tensor, offsets: Tensor, batch: int, starts: Tensor | None
) -> None:
    for sequence, (first, end) in enumerate(itertools.pairwise([*offsets[:batch].tolist(), len(out)])):
        start = 0 if starts is None else int(starts[sequence])
        out[first:end] = widened(rows_of(cache, table[sequence], start, start + end - first))


def logits_of(q: Tensor, weights: Tensor, keys: Tensor, scales: Tensor) -> Tensor:
    return weights @ (q.float() @ keys.view(E4M3).float().T).relu() * scales.view(torch.float32).flatten()


@kernel
def prefill_logits(q: Any, kv: Any, weights: Tensor, starts: Tensor, ends: Tensor, width: int, **_: Any) -> Tensor:
    out = torch.zeros(len(weights), width)
    for row, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        out[row, : end - start] = logits_of(q[0][row], weights[row], kv[0][start:end], kv[1][start:end])
    return out


@kernel
def decode_logits(
    q: Any, cache: Tensor, weights: Tensor, lengths: Tensor, table: Tensor, _plan: Tensor, width: int, **_: Any
) -> Tensor:
    out, count = torch.zeros(len(weights), width), q[0].shape[1]
    for row, (queries, length) in enumerate(zip(q[0].flatten(0, 1), lengths.flatten().tolist(), strict=True)):
        if length > 0:
            out[row, :length] = logits_of(queries, weights[row], *index_keys(cache, table[row // count], length))
    return out


@serves("_C")
def top_k_per_row_prefill(logits: Tensor, starts: Tensor, ends: Tensor, out: Tensor, *_: int) -> None:
    out.fill_(-1)
    for row, picks, start, end in zip(logits, out, starts.tolist(), ends.tolist(), strict=True):
        count = max(min(end - start, len(picks)), 0)
        picks[:count] = row[start:end].topk(count).indices


@serves("_C")
def top_k_per_row_decode(logits: Tensor, count: int, lengths: Tensor, out: Tensor, *_: int) -> None:
    ends = lengths if lengths.dim() == 2 else lengths[:, None] + torch.arange(1 - count, 1)
    top_k_per_row_prefill(logits, torch.zeros_like(ends.flatten()), ends.flatten(), out)


def attend_to_picks(
    q: Tensor, rows: Tensor, picks: Tensor, counts: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    results = []
    for token, slots in enumerate(picks):
        slots = slots if counts is None else slots[: int(counts[token])]
        keys = rows[slots[(slots >= 0) & (slots < len(rows))]]
        keys = widened(keys) if keys.itemsize == 1 else keys
        results.append(attend(q[token, None], keys, keys[..., :512], scale, causal=False))
    return torch.cat([out for out, _ in results]).to(q.dtype), torch.cat([lse.T for _, lse in results])


@serves("_flashmla_C")
def sparse_prefill_fwd(
    q: Tensor,
    rows: Tensor,
    picks: Tensor,
    scale: float,
    _width: int,
    _sink: None,
    counts: Tensor | None,
    out: Tensor | None,
) -> list[Tensor]:
    result, lse = attend_to_picks(q, rows, picks[:, 0], counts, scale)
    return [result if out is None else out.copy_(result), lse, lse]


@serves("_flashmla_C")
def sparse_decode_fwd(
    q: Tensor, cache: Tensor, picks: Tensor, counts: Tensor | None, _sink: None, _plan: None, _splits: None,
    _extra: None, _extra_picks: None, _extra_counts: None, _width: int, scale: float, out: Tensor | None = None,
) -> tuple[Tensor, Tensor, None, None]:  # fmt: skip
    counts = None if counts is None else counts.repeat_interleave(q.shape[1])
    result, lse = attend_to_picks(q.flatten(0, 1), cache.flatten(0, 1), picks.flatten(0, 1), counts, scale)
    result, lse = result.unflatten(0, q.shape[:2]), lse.unflatten(0, q.shape[:2]).transpose(1, 2)
    return result if out is None else out.copy_(result), lse, None, None


vars(sys.modules.setdefault("deep_gemm", types.ModuleType("deep_gemm"))).update(
    fp8_fp4_mqa_logits=prefill_logits,
    fp8_fp4_paged_mqa_logits=decode_logits,
    get_paged_mqa_logits_metadata=lambda lengths, page_size, slots: lengths.new_zeros(slots + 1, 2),
    get_num_sms=lambda: 132,
)
