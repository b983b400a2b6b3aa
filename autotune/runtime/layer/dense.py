"""A dense layer's call, from hidden states to hidden states, and its absorbed form. Nothing here needs torch."""

from collections.abc import Callable, Mapping
from typing import Any

from ..formats import MLA, MLA_FP8
from ..ops.layer_q_norm import MOST_RANK
from ..symbols import cdiv, most
from ..views import ALIGNMENT, View
from .chain import Chain, stage
from .expanded import EXPANDED
from .mixed import MIXED
from .rows import LayerRows
from .schedule import schedule_for
from .step import Step, declare, o, prepare, q_b, qkv_a, rope_in_place, wide_kv_b

CALL = declare(MLA_FP8)
PROJECTIONS = "qkv_a", "q_b", "o"
MOST_FUSED_KEYS = 1 << 24  # a longer bound would overflow the positions of layer_attend's schedule
# Of all heads and rows, in a call that no row of the table serves. Beyond that, the plain products are the faster.
MOST_FUSED_VALUES = 1 << 20


class DenseStep(Step):
    """The absorbed form attends on an even layout, with q_len rows for each sequence."""

    query: tuple[View, View]  # in the latent space and RoPE's, each [batch, q_len, heads, width]
    attended: View

    def run(self, rows_for: Callable[[dict[str, int | str]], LayerRows]) -> None:
        key = self.key()
        rows = rows_for(key) if key else None
        switch = rows and rows.switch_row(self.kv_len)
        sizes = self.tokens, self.batch, self.kv_len, switch
        self.schedule = schedule_for(self.shape, self.options, *sizes)
        if self.schedule.is_mixed and not self.w_uk.rows_are_aligned:  # which a mixed call's own kernels need
            self.schedule = schedule_for(self.shape, self.options._replace(form="expanded"), *sizes)
        if self.schedule.is_mixed or self.schedule.passes:
            (MIXED if self.schedule.is_mixed else EXPANDED).run(self)
            return
        ABSORBED.run(self, self._kernels(rows) if rows and self._may_fuse else {})

    @property
    def _may_fuse(self) -> bool:
        """The fused kernels take the layer's buffers as it makes them, but a user can replace one with a view."""
        given, names = self.given, ("q_norm", "kv_norm", "frequencies")
        buffers = filter(None, (wide_kv_b(self.weights), *self.projections.values(), *map(self.weights.get, names)))
        are_dense = all(one.starts_on(ALIGNMENT) and one.has_one_stride(0, len(one.shape)) for one in buffers)
        are_aligned = all(one.rows_are_aligned for one in (given.hidden, given.kv_cache, given.out))
        return bool(are_dense and are_aligned and self.kv_len <= MOST_FUSED_KEYS)

    def _kernels(self, rows: LayerRows) -> Mapping[str, str]:
        """Its row's. With none, it takes those usual fusions that the package has for this card."""
        q_len, arch = self.schedule.q_len, self.program.card.gpu.arch
        if row := rows.decode_row(q_len, most(cdiv(self.tokens, q_len), self.batch), self.kv_len):
            return row.kernels
        values = self.shape.heads * self.shape.value * most(self.tokens, self.batch * q_len)
        if values > MOST_FUSED_VALUES or self.q_rank > MOST_RANK:
            return {}
        held = {name for name, one in self.program.dispatchers.items() if one.catalog.fallbacks.get(arch)}
        return {one.name: "" for one in USUAL_FUSIONS if one.op in held}

    def key(self) -> dict[str, int | str]:
        """That of its rows. The CPU has none, nor a batch-invariant call, nor a mix of e4m3 and 16-bit projections."""
        shape, given = self.shape, self.given
        kinds = {self.weights[name].dtype for name in PROJECTIONS}
        if not self.program.card or self.options.batch_invariant or len(kinds) > 1:
            return {}
        sizes = dict(n=MLA.width + self.q_rank, k=given._hidden, heads=shape.heads, nope=shape.nope)
        return dict(sizes, value=shape.value, weights=kinds.pop(), dtype=given.dtype, kv_dtype=given.kv_dtype)

    @property
    def projections(self) -> dict[str, Any]:
        """With their scales."""
        return {name: self.weights[name] for one in PROJECTIONS for name in (one, f"{one}_scale")}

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


def _make_queries(step: DenseStep, op: str, **arguments: Any) -> None:
    sizes = dict(kv_len=step.kv_len, q_len=step.schedule.q_len)
    step.plan = step.call(op, key=step.qkv[:, -MLA.width :], w_uk=step.w_uk, **step.for_caching, **sizes, **arguments)
    step.query = step.plan.q[..., : MLA.latent], step.plan.q[..., MLA.latent :]


def _make_input(step: DenseStep, projection: str, op: str, **arguments: Any) -> View:
    """It is quantised where the projection's weights are, unless the user's own kernel takes only 16 bits."""
    (n, k), is_e4m3 = step.weights[projection].shape, step.weights[projection].dtype == "fp8"
    key = dict(n=n, k=k, dtype=step.given.dtype, x_dtype="fp8")
    quantizes = is_e4m3 and not step.program.dispatchers["fp8_block_gemm"].lacks_own_kernel(key)
    made = step.call(op, **arguments, ue8m0=step.shape.ue8m0, quantizes=quantizes)
    step.x_scales[projection] = made.scales
    out: View = made.out
    return out


@stage()
def norm(step: DenseStep) -> None:
    if weight := step.weights["q_norm"]:
        step.q_a = _make_input(step, "q_b", "layer_q_norm", x=step.q_a, weight=weight, eps=step.shape.eps)


@stage("layer_gen_pre")
def pre(step: DenseStep) -> None:
    """After layer_q_norm, only q_b_proj can still be running."""
    _make_queries(step, "layer_gen_pre", x=step.q, is_settled=step.q_rank > 0)


@stage("layer_queries")
def queries(step: DenseStep) -> None:
    product = dict(weight=step.weights["q_b"], weight_scale=step.weights["q_b_scale"], ue8m0=step.shape.ue8m0)
    _make_queries(step, "layer_queries", x=step.q_a, **product)


@stage("layer_gen_post")
def post(step: DenseStep) -> None:
    rows = dict(x=step.attended, places=step.plan.places)
    step.heads = _make_input(step, "o", "layer_gen_post", **rows, w_uv=step.w_uv.mT)


@stage("layer_attend")
def attend(step: DenseStep) -> None:
    step.heads = step.call(
        "layer_attend", q=step.query[0], q_rope=step.query[1], **step.cache, w_uv=step.w_uv.mT, tokens=step.tokens,
        seq_lens=step.plan.lengths, cu_seqlens=step.given.cu_seqlens, max_seq_len=step.kv_len,
        softmax_scale=step.shape.softmax_scale,
    ).out  # fmt: skip


@stage("layer_whole")
def whole(step: DenseStep) -> None:
    step.call(
        "layer_whole", x=step.given.hidden, **step.projections, w_uk=step.w_uk, w_uv=step.w_uv.mT, **step.for_caching,
        kv_len=step.kv_len, q_len=step.schedule.q_len, softmax_scale=step.shape.softmax_scale, ue8m0=step.shape.ue8m0,
        out=step.given.out,
    )  # fmt: skip


ABSORBED = Chain(
    qkv_a, prepare, q_b, rope, gen_pre, decode, gen_post, unpad, o,
    fusions={
        norm: (prepare,),
        pre: (rope, gen_pre),
        queries: (prepare, q_b, rope, gen_pre, pre),
        post: (gen_post, unpad),
        attend: (decode, gen_post, unpad, post),
        whole: (qkv_a, prepare, q_b, rope, gen_pre, decode, gen_post, unpad, o, norm, pre, queries, post, attend),
    },
    brings={pre: norm},
)  # fmt: skip
USUAL_FUSIONS = pre, post
