"""The arguments of one call of the layer, and the steps that every kind of call takes. None waits for the device."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..arguments import ACTIVATIONS
from ..cache.checks import FP8_CACHES, check_kv_scale, holds_scales
from ..cache.layout import LATENT, ROPE, WIDTH
from ..layer_prepare.signature import Schedule
from ..layer_prepare.tensors import Inputs
from ..mla_decode.checks import length_bound
from ..signature import MAX_POSITIONS
from ..tensors import require_no_self_overlap, require_tensor
from .kernels import Kernels
from .schedule import Options, Shape
from .table import Chosen
from .weights import Weights


def check_dense_cache(kv_cache: Tensor, dtype: torch.dtype, device: torch.device) -> None:
    require_tensor("kv_cache", kv_cache, (dtype, *FP8_CACHES), device, ("pages", "page_size", WIDTH))


class Batch(NamedTuple):
    hidden: Tensor
    kv_cache: Tensor
    block_table: Tensor
    cu_seqlens: Tensor
    seq_lens: Tensor
    kv_scale: float | Tensor | None

    def checked(self, weights: Weights, check_cache: Callable[[Tensor, torch.dtype, torch.device], None]) -> "Batch":
        """All of it comes before the first launch, so a call that is refused leaves the cache as it was."""
        hidden, kv_cache, block_table, cu_seqlens, seq_lens, kv_scale = self
        dtype, device = weights.wide_kv_b.dtype, weights.kv_b.device
        if dtype not in ACTIVATIONS:
            raise TypeError(f"the layer was cast to {dtype}, which has no kernels. Call .bfloat16() or .half() on it.")
        if hidden.device != device:
            raise ValueError(f"hidden is on {hidden.device}, but the layer is on {device}. Move either with .to().")
        require_tensor("hidden", hidden, [dtype], device, ("tokens", weights.o.shape[0]))
        check_cache(kv_cache, dtype, device)
        require_no_self_overlap("kv_cache", kv_cache)
        require_tensor("block_table", block_table, [torch.int32], device, ("batch", "max_pages"))
        require_tensor("cu_seqlens", cu_seqlens, [torch.int32], device, (block_table.shape[0] + 1,))
        require_tensor("seq_lens", seq_lens, [torch.int32], device, block_table.shape[:1])
        if kv_scale is None and kv_cache.dtype in FP8_CACHES and not holds_scales(kv_cache):
            return self._replace(kv_scale=1.0)
        check_kv_scale(kv_cache, kv_scale)
        return self


class Step:
    """What the calls of a dense and a sparse layer share."""

    check_cache = staticmethod(check_dense_cache)

    def __init__(self, kernels: Kernels, shape: Shape, weights: Weights, batch: Batch) -> None:
        self.kernels, self.shape, self.weights = kernels, shape, weights
        self.batch = batch.checked(weights, self.check_cache)
        self.chosen: Chosen = {}

    def length_bound(self, options: Options) -> int:
        """0 for a call with no rows or no sequences."""
        hidden, kv_cache, block_table, _, seq_lens, _ = self.batch
        if not (hidden.shape[0] and seq_lens.shape[0]):
            return 0
        kv_len = min(length_bound(kv_cache, block_table, options.max_seq_len), MAX_POSITIONS - 1)  # 1 more is poison
        if not (kv_len and options.max_seqlen_q) or options.max_total_len == 0:
            raise ValueError(
                f"hidden has {len(hidden)} rows, but max_seqlen_q, max_seq_len, max_total_len or the size of "
                "block_table or kv_cache is 0. Each must hold the new tokens too."
            )
        return kv_len

    def zeros(self, out: Tensor | None) -> Tensor:
        return (torch.empty_like(self.batch.hidden) if out is None else out).zero_()

    def prepare(self, schedule: Schedule) -> tuple[Tensor, Tensor, Any]:
        """Caches the new tokens. Gives the queries' normed latent, the queries before RoPE, and attention's plan."""
        kernels, shape, weights = self.kernels, self.shape, self.weights
        _, kv_cache, block_table, cu_seqlens, seq_lens, kv_scale = self.batch
        qkv, constants = self.qkv_a(), (weights.q_norm, weights.kv_norm, weights.frequencies)
        inputs = Inputs(qkv, *constants, kv_cache, block_table, cu_seqlens, seq_lens)
        rope = shape.interleaved, shape.eps, shape.rope_factor
        plan = kernels.layer_prepare(inputs, schedule, (shape.heads, shape.value), *rope, kv_scale)
        q_a = self.q_a(qkv)
        q = self.project(q_a, weights.q_b, weights.q_b_scale, "q_b")
        return q_a, self.as_heads(q, shape.nope + ROPE), plan

    def qkv_a(self) -> Tensor:
        return self.project(self.batch.hidden, self.weights.qkv_a, self.weights.qkv_a_scale, "qkv_a")

    def q_a(self, qkv: Tensor) -> Tensor:
        """What q_b_proj or q_proj starts from."""
        return self.batch.hidden if self.weights.q_norm is None else qkv[:, : self.weights.q_norm.shape[0]]

    def output(self, heads: Tensor, out: Tensor | None) -> Tensor:
        return self.project(heads.flatten(1), self.weights.o, self.weights.o_scale, "o", out)

    def project(
        self, x: Tensor, weight: Tensor, scale: Tensor | None, step: str = "", out: Tensor | None = None
    ) -> Tensor:
        kernels, chosen = self.kernels, self.chosen.get(step)
        if scale is None:
            wide = kernels.qkv_a_gemm if step == "qkv_a" else kernels.gemm
            return (chosen or wide)(x, weight, out=out, static_weight=True)
        return (chosen or kernels.fp8_block_gemm)(x, weight, scale, ue8m0=self.shape.ue8m0, out=out, static_weight=True)

    def as_heads(self, product: Tensor, width: int) -> Tensor:
        """An e4m3 shard may start with some of the previous rank's rows."""
        return product[:, -self.shape.heads * width :].view(-1, self.shape.heads, width)

    @functools.cached_property
    def absorbers(self) -> tuple[Tensor, Tensor]:
        """The weights of mla_gen_pre and mla_gen_post."""
        shape = self.shape
        w_uk, w_uv = self.weights.wide_kv_b.view(shape.heads, -1, LATENT).split([shape.nope, shape.value], 1)
        return w_uk, w_uv.mT
