"""One call of a dense layer, from hidden states to hidden states."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..arguments import DTYPE_NAMES
from ..cache.layout import LATENT, ROPE, WIDTH
from ..layer_prepare.signature import Schedule
from ..layer_prepare.tensors import Expanded
from ..tensors import rows_are_aligned
from .rows import LayerRows
from .schedule import Options, schedule_for
from .signature import MOST_FUSED_KEYS, QuerySettings
from .step import Step


class Queries(NamedTuple):
    """In the latent space, and laid out as [batch, q_len, heads, width]."""

    latent: Tensor
    rope: Tensor
    lengths: Tensor
    places: Tensor  # each token's row of that layout, or -1


class DenseStep(Step):
    def run(self, options: Options, out: Tensor | None = None) -> Tensor:
        options, (hidden, kv_cache, _, _, seq_lens, _) = options.checked(), self.batch
        if not (kv_len := self.length_bound(options)):
            return self.zeros(out)
        if options.batch_invariant:
            self.kernels = self.kernels.batch_invariant()
        tokens, batch, rows = hidden.shape[0], seq_lens.shape[0], None if options.batch_invariant else self.measured()
        schedule = schedule_for(self.shape, options, tokens, batch, kv_len, rows and rows.switch_row(kv_len))
        if schedule.passes:
            _, q, plan = self.prepare(schedule)
            return self.output(self.expanded(q, plan, schedule), out)
        if rows and kv_len <= MOST_FUSED_KEYS and rows_are_aligned(hidden) and rows_are_aligned(kv_cache):
            sequences = max(-(-tokens // schedule.q_len), batch)
            self.chosen = self.kernels.table.chosen(rows, schedule.q_len, sequences, kv_len)
        queries = self.fused_queries(kv_len) if "queries" in self.chosen else self.queries(schedule)
        attend = self.fused_attention if "attend" in self.chosen else self.attention
        return self.output(attend(queries, kv_len), out)

    def measured(self) -> LayerRows | None:
        """There are no rows for the CPU, nor for a mix of e4m3 and 16-bit projections."""
        shape, weights, (hidden, kv_cache, *_) = self.shape, self.weights, self.batch
        is_wide = weights.o_scale is None
        if not hidden.is_cuda or not is_wide == (weights.qkv_a_scale is None) == (weights.q_b_scale is None):
            return None
        n, dtype = WIDTH + (0 if weights.q_norm is None else weights.q_norm.shape[0]), DTYPE_NAMES[hidden.dtype]
        forms = dtype if is_wide else "fp8", dtype, DTYPE_NAMES[kv_cache.dtype]
        key = n, hidden.shape[1], shape.heads, shape.nope, shape.value, *forms
        return self.kernels.table.rows(key, hidden.get_device())

    @property
    def moves(self) -> bool:
        """A lone row of a lone sequence is in its place."""
        return self.batch.hidden.shape[0] * self.batch.seq_lens.shape[0] > 1

    def queries(self, schedule: Schedule) -> Queries:
        kernels, shape, (_, q, plan) = self.kernels, self.shape, self.prepare(schedule)
        even = plan.lengths.shape[0], schedule.q_len
        q = kernels.layer_rows(q, plan.sources if self.moves else None, plan.turns, shape.interleaved)
        latent = self.chosen.get("gen_pre", kernels.mla_gen_pre)(q[..., : shape.nope], self.absorbers[0])
        return Queries(latent.unflatten(0, even), q[..., shape.nope :].unflatten(0, even), plan.lengths, plan.places)

    def fused_queries(self, kv_len: int) -> Queries:
        shape, weights, batch, qkv = self.shape, self.weights, self.batch, self.qkv_a()
        q, lengths, places = self.chosen["queries"](
            self.q_a(qkv), qkv[:, -WIDTH:], weights.q_b, weights.q_b_scale, self.absorbers[0],
            weights.q_norm, weights.kv_norm, weights.frequencies,
            batch.block_table, batch.cu_seqlens, batch.seq_lens, batch.kv_cache, batch.kv_scale,
            QuerySettings(kv_len, shape.interleaved, shape.ue8m0, shape.eps, shape.rope_factor),
        )  # fmt: skip
        return Queries(q[..., :LATENT], q[..., -ROPE:], lengths, places)

    def attention(self, queries: Queries, kv_len: int) -> Tensor:
        kernels, batch = self.kernels, self.batch
        attended, _ = self.chosen.get("decode", kernels.mla_decode)(
            queries[:2], batch.kv_cache, batch.block_table, queries.lengths,
            softmax_scale=self.shape.softmax_scale, kv_scale=batch.kv_scale, max_seq_len=kv_len,
        )  # fmt: skip
        heads = self.chosen.get("gen_post", kernels.mla_gen_post)(attended.flatten(0, 1), self.absorbers[1])
        return kernels.layer_rows(heads, queries.places) if self.moves else heads

    def fused_attention(self, queries: Queries, kv_len: int) -> Tensor:
        batch = self.batch
        heads: Tensor = self.chosen["attend"](
            queries.latent, queries.rope, batch.kv_cache, batch.block_table, queries.lengths, batch.cu_seqlens,
            self.absorbers[1], batch.hidden.shape[0], self.shape.softmax_scale, kv_len, batch.kv_scale,
        )  # fmt: skip
        return heads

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
        kv = self.project(rows[:, :LATENT], weights.kv_b, weights.kv_b_scale)
        k_nope, v = self.as_heads(kv, shape.nope + shape.value).split([shape.nope, shape.value], 2)
        kernels.mla_prefill(
            q, (k_nope, rows[:, LATENT:]), v, batch.cu_seqlens, offsets,
            max_seqlen_q=schedule.q_len, softmax_scale=shape.softmax_scale, causal=number == 0, out=out, lse=lse,
        )  # fmt: skip
