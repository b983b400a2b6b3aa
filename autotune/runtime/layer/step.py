"""One call of the layer, from hidden states to hidden states. It never waits for the device."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..arguments import ACTIVATIONS
from ..cache.checks import FP8_CACHES, check_kv_scale, holds_scales
from ..cache.layout import LATENT, ROPE, WIDTH
from ..layer_prepare.signature import Schedule
from ..layer_prepare.tensors import Absorbed, Expanded, Inputs
from ..mla_decode.checks import length_bound
from ..tensors import require_no_self_overlap, require_tensor
from .kernels import Kernels
from .schedule import Options, Shape, schedule_for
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
    """A dense layer's call. SparseStep has its own `run`, and uses the methods after it down to `absorbers`."""

    check_cache = staticmethod(check_dense_cache)

    def __init__(self, kernels: Kernels, shape: Shape, weights: Weights, batch: Batch) -> None:
        self.kernels, self.shape, self.weights = kernels, shape, weights
        self.batch = batch.checked(weights, self.check_cache)

    def run(self, options: Options, out: Tensor | None = None) -> Tensor:
        options = options.checked()
        if not (kv_len := self.length_bound(options)):
            return self.zeros(out)
        schedule = schedule_for(self.shape, options, self.batch.hidden.shape[0], self.batch.seq_lens.shape[0], kv_len)
        _, q, plan = self.prepare(schedule)
        heads = self.expanded(q, plan, schedule) if schedule.passes else self.absorbed(q, plan, schedule)
        return self.project(heads.flatten(1), self.weights.o, self.weights.o_scale, self.kernels.gemm, out)

    def length_bound(self, options: Options) -> int:
        """0 for a call with no rows or no sequences."""
        hidden, kv_cache, block_table, _, seq_lens, _ = self.batch
        if not (hidden.shape[0] and seq_lens.shape[0]):
            return 0
        kv_len = length_bound(kv_cache, block_table, options.max_seq_len)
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
        hidden, kv_cache, block_table, cu_seqlens, seq_lens, kv_scale = self.batch
        qkv = self.project(hidden, weights.qkv_a, weights.qkv_a_scale, kernels.qkv_a_gemm)
        constants = weights.q_norm, weights.kv_norm, weights.frequencies
        inputs = Inputs(qkv, *constants, kv_cache, block_table, cu_seqlens, seq_lens)
        rope = shape.interleaved, shape.eps, shape.rope_factor
        plan = kernels.layer_prepare(inputs, schedule, (shape.heads, shape.value), *rope, kv_scale)
        q_a = hidden if weights.q_norm is None else qkv[:, : weights.q_norm.shape[0]]
        q = self.project(q_a, weights.q_b, weights.q_b_scale, kernels.gemm)
        return q_a, self.as_heads(q, shape.nope + ROPE), plan

    def project(
        self, x: Tensor, weight: Tensor, scale: Tensor | None, wide: Callable[..., Tensor], out: Tensor | None = None
    ) -> Tensor:
        if scale is None:
            return wide(x, weight, out=out, static_weight=True)
        return self.kernels.fp8_block_gemm(x, weight, scale, ue8m0=self.shape.ue8m0, out=out, static_weight=True)

    def as_heads(self, product: Tensor, width: int) -> Tensor:
        """An e4m3 shard may start with some of the previous rank's rows."""
        return product[:, -self.shape.heads * width :].view(-1, self.shape.heads, width)

    def absorbers(self) -> tuple[Tensor, Tensor]:
        """The weights of mla_gen_pre and mla_gen_post."""
        shape = self.shape
        w_uk, w_uv = self.weights.wide_kv_b.view(shape.heads, -1, LATENT).split([shape.nope, shape.value], 1)
        return w_uk, w_uv.mT

    def absorbed(self, q: Tensor, plan: Absorbed, schedule: Schedule) -> Tensor:
        """Queries move into the latent space, and attend to the cache as it is."""
        kernels, shape, batch = self.kernels, self.shape, self.batch
        even = plan.lengths.shape[0], schedule.q_len
        moves = q.shape[0] * even[0] > 1  # a lone row of a lone sequence is in its place
        q = kernels.layer_rows(q, plan.sources if moves else None, plan.turns, shape.interleaved)
        w_uk, w_uv = self.absorbers()
        latent = kernels.mla_gen_pre(q[..., : shape.nope], w_uk)
        attended, _ = kernels.mla_decode(
            (latent.unflatten(0, even), q[..., shape.nope :].unflatten(0, even)),
            batch.kv_cache, batch.block_table, plan.lengths,
            softmax_scale=shape.softmax_scale, kv_scale=batch.kv_scale, max_seq_len=schedule.kv_len,
        )  # fmt: skip
        heads = kernels.mla_gen_post(attended.flatten(0, 1), w_uv)
        return kernels.layer_rows(heads, plan.places) if moves else heads

    def expanded(self, q: Tensor, plan: Expanded, schedule: Schedule) -> Tensor:
        """Cached rows become keys and values for each head, a pass at a time."""
        q = self.kernels.layer_rows(q, None, plan.turns, self.shape.interleaved)
        if schedule.passes == 1:
            self.attend(q, plan, schedule, 0, plan.heads, None)
            return plan.heads
        lse, part_lse = q.new_full((2, *q.shape[:2]), -torch.inf, dtype=torch.float32)  # as it stays for padding
        part = torch.empty_like(plan.heads)
        self.attend(q, plan, schedule, 0, plan.heads, lse)
        for number in range(1, schedule.passes):
            self.attend(q, plan, schedule, number, part, part_lse)
            self.kernels.merge_states(plan.heads, lse, part, part_lse, out=plan.heads, lse=lse)
        return plan.heads

    def attend(
        self, q: Tensor, plan: Expanded, schedule: Schedule, number: int, out: Tensor, lse: Tensor | None
    ) -> None:
        kernels, shape, weights, batch = self.kernels, self.shape, self.weights, self.batch
        offsets, starts = plan.spans[number, 0], plan.spans[number, 1, :-1]
        rows = q.new_empty((schedule.rows(number, q.shape[0]), WIDTH))
        kernels.gather_mla(batch.kv_cache, batch.block_table, offsets, starts=starts, kv_scale=batch.kv_scale, out=rows)
        kv = self.project(rows[:, :LATENT], weights.kv_b, weights.kv_b_scale, kernels.gemm)
        k_nope, v = self.as_heads(kv, shape.nope + shape.value).split([shape.nope, shape.value], 2)
        kernels.mla_prefill(
            q, (k_nope, rows[:, LATENT:]), v, batch.cu_seqlens, offsets,
            max_seqlen_q=schedule.q_len, softmax_scale=shape.softmax_scale, causal=number == 0, out=out, lse=lse,
        )  # fmt: skip
