"""A dense layer's call, from hidden states to hidden states, and its absorbed form. Nothing here needs torch."""

from collections.abc import Callable

from ..formats import MLA, MLA_FP8
from ..symbols import cdiv, most
from ..views import View
from .chain import Chain, stage
from .expanded import EXPANDED
from .mixed import MIXED
from .rows import LayerRows
from .schedule import schedule_for
from .step import Step, declare, o, prepare, q_b, qkv_a, rope_in_place

CALL = declare(MLA_FP8)
MOST_FUSED_KEYS = 1 << 24  # a longer bound would overflow the positions of layer_attend's schedule


class DenseStep(Step):
    """The absorbed form attends on an even layout, with q_len rows for each sequence."""

    query: tuple[View, View]  # in the latent space and RoPE's, each [batch, q_len, heads, width]
    attended: View

    def run(self, rows_for: Callable[[dict[str, int | str]], LayerRows]) -> None:
        key, given = self.key(), self.given
        rows = rows_for(key) if key else None
        switch = rows and rows.switch_row(self.kv_len)
        sizes = self.tokens, self.batch, self.kv_len, switch
        self.schedule = schedule_for(self.shape, self.options, *sizes)
        if self.schedule.is_mixed and not self.w_uk.rows_are_aligned:  # which a mixed call's own kernels need
            self.schedule = schedule_for(self.shape, self.options._replace(form="expanded"), *sizes)
        if self.schedule.is_mixed or self.schedule.passes:
            (MIXED if self.schedule.is_mixed else EXPANDED).run(self)
            return
        row, q_len = None, self.schedule.q_len
        if (
            rows
            and self.kv_len <= MOST_FUSED_KEYS
            and given.hidden.rows_are_aligned
            and given.kv_cache.rows_are_aligned
        ):
            row = rows.decode_row(q_len, most(cdiv(self.tokens, q_len), self.batch), self.kv_len)
        ABSORBED.run(self, row.kernels if row else {})

    def key(self) -> dict[str, int | str]:
        """That of its rows. The CPU has none, nor a batch-invariant call, nor a mix of e4m3 and 16-bit projections."""
        shape, given, norm = self.shape, self.given, self.weights["q_norm"]
        kinds = {self.weights[name].dtype for name in ("qkv_a", "q_b", "o")}
        if not self.program.card or self.options.batch_invariant or len(kinds) > 1:
            return {}
        sizes = dict(n=MLA.width + (norm.shape[0] if norm else 0), k=given._hidden, heads=shape.heads, nope=shape.nope)
        return dict(sizes, value=shape.value, weights=kinds.pop(), dtype=given.dtype, kv_dtype=given.kv_dtype)

    @property
    def moves(self) -> bool:
        """A lone row of a lone sequence is in its place."""
        return bool(self.tokens * self.batch > 1)


@stage()
def rope(step: DenseStep) -> None:
    if step.moves:
        plan, interleaved = step.plan, step.shape.interleaved
        step.q = step.call("layer_rows", x=step.q, sources=plan.sources, turns=plan.turns, interleaved=interleaved).out
    else:
        rope_in_place.run(step)


@stage("mla_gen_pre")
def gen_pre(step: DenseStep) -> None:
    nope, even = step.shape.nope, (step.batch, step.schedule.q_len)
    latent = step.call("mla_gen_pre", q_nope=step.q[..., :nope], w_uk=step.w_uk).out
    step.query = latent.unflatten(0, even), step.q[..., nope:].unflatten(0, even)


@stage("mla_decode")
def decode(step: DenseStep) -> None:
    bounds = dict(seq_lens=step.plan.lengths, max_seq_len=step.kv_len)
    attention = step.call("mla_decode", q=step.query, **step.cache, **bounds, softmax_scale=step.shape.softmax_scale)
    step.attended = attention.out.merged(0, 2)


@stage("mla_gen_post")
def gen_post(step: DenseStep) -> None:
    step.heads = step.call("mla_gen_post", attn=step.attended, w_uv=step.w_uv).out


@stage()
def unpad(step: DenseStep) -> None:
    if step.moves:
        step.heads = step.call("layer_rows", x=step.heads, sources=step.plan.places).out


@stage("layer_queries")
def queries(step: DenseStep) -> None:
    step.plan = step.call(
        "layer_queries", x=step.q_a, key=step.qkv[:, -MLA.width :], **step.for_caching, kv_len=step.kv_len,
        weight=step.weights["q_b"], weight_scale=step.weights["q_b_scale"], ue8m0=step.shape.ue8m0, w_uk=step.w_uk,
    )  # fmt: skip
    step.query = step.plan.q[..., : MLA.latent], step.plan.q[..., MLA.latent :]


@stage("layer_attend")
def attend(step: DenseStep) -> None:
    step.heads = step.call(
        "layer_attend", q=step.query[0], q_rope=step.query[1], **step.cache, w_uv=step.w_uv.mT, tokens=step.tokens,
        seq_lens=step.plan.lengths, cu_seqlens=step.given.cu_seqlens, max_seq_len=step.kv_len,
        softmax_scale=step.shape.softmax_scale,
    ).out  # fmt: skip


ABSORBED = Chain(
    qkv_a, prepare, q_b, rope, gen_pre, decode, gen_post, unpad, o,
    fusions={queries: (prepare, q_b, rope, gen_pre), attend: (decode, gen_post, unpad)},
)  # fmt: skip
