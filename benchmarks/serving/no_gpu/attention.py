"""Stands in for the kernels of vLLM's own dense MLA on Hopper, so that stock runs: its caches, FA3 and FlashMLA."""

import itertools
from typing import Any

import torch
from torch import Tensor

from .operators import E4M3, serves, to_e4m3


def rows_of(cache: Tensor, pages: Tensor, start: int, end: int) -> Tensor:
    positions = torch.arange(start, end)
    return cache[pages[positions // cache.shape[1]], positions % cache.shape[1]]


def write_rows(cache: Tensor, slots: Tensor, rows: Tensor) -> None:
    """Rows with a negative slot, or with none, are padding."""
    rows, slots = rows[: len(slots)][slots >= 0], slots[slots >= 0]
    cache[slots // cache.shape[1], slots % cache.shape[1]] = rows


def attend(q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool) -> tuple[Tensor, Tensor]:
    """Each is [tokens, heads, channels], and the LSE is [heads, tokens]."""
    scores = q.float().transpose(0, 1) @ k.float().permute(1, 2, 0) * scale
    if causal:
        scores.masked_fill_(torch.ones(len(q), len(k)).triu(len(k) - len(q) + 1).bool(), -torch.inf)
    return (scores.softmax(2).nan_to_num() @ v.float().transpose(0, 1)).transpose(0, 1), scores.logsumexp(2)


@serves("_C_cache_ops")
def concat_and_cache_mla(
    latent: Tensor, rope: Tensor, cache: Tensor, slots: Tensor, kind: str, scale: Tensor, *_: bool
) -> None:
    rows = torch.cat([latent, rope], 1)
    write_rows(cache, slots, to_e4m3(rows.float() / scale).view(cache.dtype) if kind.startswith("fp8") else rows)


@serves("_C_cache_ops")
def reshape_and_cache_flash(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, *_: Any) -> None:
    """The 16-bit cache of a draft model with no MLA."""
    write_rows(k_cache, slots, k)
    write_rows(v_cache, slots, v)


@serves("_C_cache_ops")
def cp_gather_cache(
    cache: Tensor, out: Tensor, table: Tensor, offsets: Tensor, batch: int, starts: Tensor | None
) -> None:
    for sequence, (first, end) in enumerate(itertools.pairwise(offsets[: batch + 1].tolist())):
        start = 0 if starts is None else int(starts[sequence])
        out[first:end] = rows_of(cache, table[sequence], start, start + end - first)


@serves("_C_cache_ops")
def gather_and_maybe_dequant_cache(
    cache: Tensor, out: Tensor, table: Tensor, offsets: Tensor, _owners: Tensor, _count: int, kind: str, scale: Tensor,
    starts: Tensor | None,
) -> None:  # fmt: skip
    values = cache.view(E4M3).float() * scale if kind.startswith("fp8") else cache
    cp_gather_cache(values, out, table, offsets, len(offsets) - 1, starts)


@serves("_C_cache_ops")
def concat_mla_q(nope: Tensor, rope: Tensor, out: Tensor) -> None:
    out.copy_(torch.cat([nope, rope], -1))


@serves("_C")
def merge_attn_states(
    out: Tensor, lse: Tensor | None, a: Tensor, a_lse: Tensor, b: Tensor, b_lse: Tensor, with_a: int | None, *_: Any
) -> None:
    both = torch.stack([a_lse, b_lse]).nan_to_num(posinf=-torch.inf, neginf=-torch.inf)
    both[0, :, len(out) if with_a is None else with_a :] = -torch.inf
    shares = both.softmax(0).transpose(1, 2)[..., None]
    out.copy_((torch.stack([a, b]).where(shares > 0, 0) * shares).sum(0))
    if lse is not None:
        lse.copy_(both.logsumexp(0))


@serves("_vllm_fa3_C")
def get_scheduler_metadata(*_: Any) -> Tensor:
    return torch.zeros(1, dtype=torch.int32)


@serves("_vllm_fa3_C")
def fwd(*values: Any) -> list[Tensor]:
    given = dict(zip((one.name for one in torch.ops._vllm_fa3_C.fwd.default._schema.arguments), values, strict=True))
    q, k, v, table = (given[name] for name in ("q", "k", "v", "page_table"))
    out = q.new_empty(*q.shape[:2], v.shape[-1]) if given["out"] is None else given["out"]
    lse = torch.zeros(q.shape[1], len(q))
    for sequence, (first, end) in enumerate(itertools.pairwise(given["cu_seqlens_q"].tolist())):
        if first == end:
            continue
        if table is None:
            keys, values_ = (one[slice(*given["cu_seqlens_k"][sequence : sequence + 2])] for one in (k, v))
        else:
            keys, values_ = (rows_of(one, table[sequence], 0, int(given["seqused_k"][sequence])) for one in (k, v))
        queries = q[first:end]
        if given["q_v"] is not None:
            queries, keys = torch.cat([queries, given["q_v"][first:end]], -1), torch.cat([keys, values_], -1)
        out[first:end], lse[:, first:end] = attend(queries, keys, values_, given["softmax_scale"], given["is_causal"])
    return [out, lse, torch.empty(0), torch.empty(0)]


@serves("_flashmla_extension_C")
def get_mla_decoding_metadata_dense_fp8(lengths: Tensor, *_: int) -> list[Tensor]:
    return [lengths.new_zeros(1, 8), lengths.new_zeros(len(lengths) + 1)]


@serves("_flashmla_extension_C")
def fwd_kvcache_mla_fp8(
    q: Tensor, cache: Tensor, width: int, lengths: Tensor, table: Tensor, scale: float, causal: bool, _plan: Tensor,
    _splits: Tensor, q_scale: Tensor, k_scale: Tensor,
) -> list[Tensor]:  # fmt: skip
    keys = [
        rows_of(cache, pages, 0, int(length)).float() * k_scale for pages, length in zip(table, lengths, strict=True)
    ]
    results = [attend(one.float() * q_scale, k, k[..., :width], scale, causal) for one, k in zip(q, keys, strict=True)]
    out, lse = map(torch.stack, zip(*results, strict=True))
    return [out.bfloat16(), lse]
