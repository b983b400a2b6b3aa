"""The peers of mla_decode. Sets of tensors that can share a plan do, as the layers of a model would."""

import functools
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...runtime.formats import MLA
from . import PeerCall

FLASH_MLA_PAGE = 64
FLASHINFER_SCRATCH_BYTES = 128 << 20
# What FlashInfer's kernels for Hopper alone take, and the most new tokens, sequences and keys of its dense one.
FLASHINFER_HEADS, FLASHINFER_PAGE = 8, 64
E4M3_Q_LEN, E4M3_BATCH, E4M3_KEYS = 6, 128, 262144

_plans: weakref.WeakValueDictionary[Hashable, "Plan"] = weakref.WeakValueDictionary()


@dataclass
class Plan:
    """What a peer's planning made. It lives as long as a call that holds it."""

    value: Any


@dataclass(frozen=True)
class DecodeInputs:
    q: Tensor
    cache: Tensor
    table: Tensor
    lengths: Tensor
    scale: float
    causal: bool
    kv_scale: float | Tensor | None

    def plan(self, make: Callable[[], Any], *more: Hashable) -> Plan:
        """The same one for all steps with equal shapes, lengths and `more`."""
        shapes = self.q.shape, self.q.dtype, self.cache.shape[1], self.cache.dtype, self.table.shape
        key = shapes, tuple(self.lengths.tolist()), self.scale, self.causal, more
        return _plans.get(key) or _plans.setdefault(key, Plan(make()))

    def offsets(self, stride: int) -> Tensor:
        return torch.arange(len(self.q) + 1, dtype=torch.int32, device=self.q.device) * stride


def _adapter(prepare: Callable[[Any, DecodeInputs], PeerCall | None]) -> Callable[..., PeerCall | None]:
    def by_keyword(
        library: Any,
        q: Tensor,
        kv_cache: Tensor,
        block_table: Tensor,
        seq_lens: Tensor,
        softmax_scale: float,
        causal: bool = True,
        kv_scale: float | Tensor | None = None,
        **_: Any,
    ) -> PeerCall | None:
        masked = causal and q.shape[1] > 1
        return prepare(library, DecodeInputs(q, kv_cache, block_table, seq_lens, softmax_scale, masked, kv_scale))

    return by_keyword


@_adapter
def flash_mla(library: Any, step: DecodeInputs) -> PeerCall | None:
    """With an e4m3 cache it takes only an e4m3 query, so it is less accurate than ours there."""
    if step.cache.shape[1] != FLASH_MLA_PAGE:
        return None
    q, cache, is_fp8 = step.q, step.cache.unsqueeze(2), step.kv_scale is not None
    options: dict[str, Any] = {"softmax_scale": step.scale, "causal": step.causal, "use_legacy": True}
    if step.kv_scale is not None:
        q, cache, one = q.to(torch.float8_e4m3fn), cache.view(torch.float8_e4m3fn), q.new_ones(1, dtype=torch.float32)
        options |= {"is_fp8_kvcache": True, "descale_q": one, "descale_k": (one * step.kv_scale).view(1)}

    def schedule() -> Any:
        empty = library.get_mla_metadata()[0]  # for a 16-bit cache, the first call fills it
        if is_fp8:
            empty.tile_scheduler_metadata, empty.num_splits = library.get_mla_decoding_metadata(
                step.lengths, q.shape[1] * q.shape[2], 1, is_fp8_kvcache=True, use_legacy=True
            )
        return empty

    plan = step.plan(schedule, "FlashMLA")
    return lambda: library.flash_mla_with_kvcache(
        q, cache, step.table, step.lengths, MLA.latent, plan.value, **options
    )[0]


@_adapter
def flash_attention(library: Any, step: DecodeInputs) -> PeerCall | None:
    """The rotary part goes in as q and k, and the latent part as qv and v."""
    if step.kv_scale is not None:
        return None
    (batch, q_len, heads, _), page_size = step.q.shape, step.cache.shape[1]
    q, cache = step.q.flatten(0, 1), step.cache.unsqueeze(2)
    common = {"cu_seqlens_q": step.offsets(q_len), "causal": step.causal or q_len == 1}
    sizes = batch, q_len, step.table.shape[1] * page_size, heads, 1, MLA.rope
    plan = step.plan(
        lambda: library.get_scheduler_metadata(
            *sizes, step.lengths, headdim_v=MLA.latent, page_size=page_size, **common
        ),
        "FlashAttention-3",
    )
    attend = functools.partial(
        library.flash_attn_with_kvcache, q[..., MLA.latent :], cache[..., MLA.latent :],
        cache[..., : MLA.latent], qv=q[..., : MLA.latent],
        page_table=step.table, cache_seqlens=step.lengths, max_seqlen_q=q_len, softmax_scale=step.scale, **common,
    )  # fmt: skip
    return lambda: attend(scheduler_metadata=plan.value).view(batch, q_len, heads, MLA.latent)


@functools.cache
def flashinfer_scratch(device: torch.device) -> Tensor:
    """All plans share it, as their calls run one after another."""
    return torch.empty(FLASHINFER_SCRATCH_BYTES, dtype=torch.uint8, device=device)


def is_hopper(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) == (9, 0)


def _flashinfer_plan(library: Any, step: DecodeInputs, dtype: torch.dtype, causal: bool, **options: str) -> Plan:
    """It holds the page table too. `dtype` is that of both the query and the cache."""
    (_, q_len, heads, _), table, page_size = step.q.shape, step.table, step.cache.shape[1]

    def wrapper() -> Any:
        made = library.mla.BatchMLAPagedAttentionWrapper(flashinfer_scratch(table.device), backend="fa3", **options)
        used = torch.arange(table.shape[1], device=table.device) * page_size < step.lengths[:, None]
        page_offsets = torch.nn.functional.pad(used.sum(1).cumsum(0), (1, 0)).int()
        made.plan(
            step.offsets(q_len), page_offsets, table[used], step.lengths, num_heads=heads,
            head_dim_ckv=MLA.latent, head_dim_kpe=MLA.rope, page_size=page_size, causal=causal,
            sm_scale=step.scale, q_data_type=dtype, kv_data_type=dtype,
        )  # fmt: skip
        return made

    return step.plan(wrapper, "FlashInfer", table.cpu().numpy().tobytes())


@_adapter
def flashinfer(library: Any, step: DecodeInputs) -> PeerCall | None:
    if step.kv_scale is not None:
        return None
    plan = _flashinfer_plan(library, step, step.q.dtype, step.causal)
    parts = *step.q.flatten(0, 1).split(MLA.latent, -1), *step.cache.split(MLA.latent, -1)
    return lambda: plan.value.run(*parts).unflatten(0, step.q.shape[:2])


@_adapter
def flashinfer_e4m3(library: Any, step: DecodeInputs) -> PeerCall | None:
    """The query is rounded to e4m3 outside the time. In a graph, each call also launches two fills of its scales."""
    (batch, q_len, heads, _), lengths, e4m3 = step.q.shape, step.lengths.tolist(), torch.float8_e4m3fn
    is_its_form = (heads, step.cache.shape[1], step.q.dtype) == (FLASHINFER_HEADS, FLASHINFER_PAGE, torch.bfloat16)
    fits = q_len <= min(E4M3_Q_LEN, *lengths) and batch <= E4M3_BATCH and max(lengths) <= E4M3_KEYS
    if step.kv_scale is None or not (is_its_form and fits and (step.causal or q_len == 1) and is_hopper(step.q.device)):
        return None
    plan = _flashinfer_plan(library, step, e4m3, True, fp8q_backend="specialized")  # so it raises, and never falls back
    parts = *step.q.to(e4m3).flatten(0, 1).split(MLA.latent, -1), *step.cache.view(e4m3).split(MLA.latent, -1)
    scale = float(step.kv_scale)  # a capture cannot read a tensor
    return lambda: plan.value.run(*parts, ckv_scale=scale, kpe_scale=scale).unflatten(0, (batch, q_len))
