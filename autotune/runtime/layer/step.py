"""One call of the layer on Views, and the stages that every kind of call has. Nothing here needs torch."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..declare import CACHED, Cache, Described, In, Op, Out, Scale
from ..formats import MLA, CacheFormat
from ..ops.layer_prepare import BATCH
from ..ops.mla_decode import length_bound
from ..signature import MAX_POSITIONS
from ..symbols import least
from ..views import ALIGNMENT, View
from .chain import stage
from .schedule import Options, Schedule, Shape

MOST_FUSED_KEYS = 1 << 24  # a longer bound would overflow the positions of layer_attend's schedule


def declare(fp8: CacheFormat, **more: Any) -> Op:
    """The tensors of a call, for their checks."""
    arguments = dict(
        hidden=In("dtype", "tokens _hidden", "hidden_stride"),
        kv_cache=Cache(formats=(MLA, fp8), is_written=True),
        **BATCH,
        kv_scale=Scale(of="kv_cache"),
        out=Out("dtype", "tokens _hidden", "out_stride"),
    )
    return Op("MLALayer", arguments=arguments | more, forms=CACHED)


class Step:
    """All checks come before the first launch, so a call that is refused leaves the cache as it was."""

    # What the stages make.
    schedule: Schedule
    qkv: View
    q_a: View  # what q_b_proj or q_proj starts from
    plan: Described  # of layer_prepare
    q: View  # [T, H, nope + 64]
    attended: View  # [rows, H, 512]
    heads: View  # [T, H, value]

    def __init__(
        self, program: Any, shape: Shape, weights: Mapping[str, Any], call: Described, options: Options
    ) -> None:
        self.program, self.shape, self.weights, self.given, self.options = program, shape, weights, call, options
        self.tokens, self.batch, self.kv_len = call.tokens, call.batch, 0
        self.x_scales: dict[str, View | None] = {}  # by projection, where an earlier stage has quantised its input
        self.cache = dict(kv_cache=call.kv_cache, block_table=call.block_table)
        if call.kv_cache.itemsize == 1 and not call._format.holds_scales:
            self.cache["kv_scale"] = call.kv_scale or call.kv_factor
        heads = wide_kv_b(weights).unflatten(0, (shape.heads, shape.nope + shape.value))
        self.w_uk, self.w_uv = heads[:, : shape.nope], heads[:, shape.nope :].mT
        if self.tokens and self.batch:
            bound = length_bound(call.kv_cache, call.block_table, options.max_seq_len)
            self.kv_len = least(bound, MAX_POSITIONS - 1)  # one more is poison
            if not (self.kv_len and options.max_seqlen_q) or options.max_total_len == 0:
                raise ValueError(
                    f"hidden has {self.tokens} rows, but max_seqlen_q, max_seq_len, max_total_len or the size of "
                    "block_table or kv_cache is 0. Each must hold the new tokens too."
                )

    def call(self, op: str, /, **arguments: Any) -> Described:
        """The glue works on each token by itself, and so needs no `batch_invariant`."""
        described: Described = self.program.call(op, **arguments, batch_invariant=self.options.batch_invariant)
        return described

    def project(self, x: View, name: str, out: View | None = None) -> View:
        """Of the 16-bit projections, only QKV-A is expected to have rows."""
        arguments, usual = dict(x=x, weight=self.weights[name], out=out, static_weight=True), self.program.wishes
        if scale := self.weights.get(f"{name}_scale"):
            scales = dict(weight_scale=scale, x_scale=self.x_scales.get(name), ue8m0=self.shape.ue8m0)
            product = self.call("fp8_block_gemm", **arguments, **scales, dtype=self.given.dtype)
        else:
            self.program.wishes = usual._replace(warns=name == "qkv_a")
            product, self.program.wishes = self.call("qkv_a_gemm", **arguments), usual
        result: View = product.out
        return result

    def make_input(self, projections: Sequence[str], op: str, **arguments: Any) -> Described:
        """It is quantised where the projections' weights are, unless the user's own kernel takes only 16 bits."""

        def takes_codes(weight: View) -> bool:
            key = dict(zip("nk", weight.shape, strict=True), dtype=self.given.dtype, x_dtype="fp8")
            return weight.dtype == "fp8" and not self.program.dispatchers["fp8_block_gemm"].lacks_own_kernel(key)

        quantizes = all(takes_codes(self.weights[name]) for name in projections)
        made = self.call(op, **arguments, ue8m0=self.shape.ue8m0, quantizes=quantizes)
        self.x_scales |= dict.fromkeys(projections, made.scales)
        return made

    def has_fallback(self, op: str) -> bool:
        """Whether the package holds that fused step for this card."""
        card, dispatcher = self.program.card, self.program.dispatchers.get(op)
        return bool(card and dispatcher and dispatcher.catalog.fallbacks.get(card.gpu.arch))

    @property
    def may_fuse(self) -> bool:
        """The fused kernels take the layer's buffers as it makes them, but a user can replace one with a view."""
        if self.options.batch_invariant:
            return False
        unread = ("kv_b", "kv_b_scale") if self.weights["absorb"] else ()
        buffers = (one for name, one in self.weights.items() if one and name not in unread)
        are_dense = all(one.starts_on(ALIGNMENT) and one.has_one_stride(0, len(one.shape)) for one in buffers)
        are_aligned = all(one.rows_are_aligned for one in (self.given.hidden, self.given.kv_cache, self.given.out))
        return bool(are_dense and are_aligned and self.kv_len <= MOST_FUSED_KEYS)

    @property
    def moves(self) -> bool:
        """A lone row of a lone sequence is in its place."""
        return bool(self.tokens * self.batch > 1)

    def as_heads(self, product: View, width: int) -> View:
        """An e4m3 shard may start with some of the previous rank's rows."""
        return product[:, -self.shape.heads * width :].unflatten(1, (self.shape.heads, width))

    @property
    def q_rank(self) -> int:
        """It is 0 for a model with q_proj."""
        return int(weight.shape[0]) if (weight := self.weights["q_norm"]) else 0

    @property
    def for_caching(self) -> dict[str, Any]:
        """What each kernel that caches the new tokens takes."""
        constants = {name: self.weights[name] for name in ("q_norm", "kv_norm", "frequencies")}
        numbers = {name: getattr(self.shape, name) for name in ("interleaved", "eps", "rope_factor")}
        return dict(self.cache, **constants, **numbers, cu_seqlens=self.given.cu_seqlens, seq_lens=self.given.seq_lens)


def wide_kv_b(weights: Mapping[str, Any]) -> View:
    """It is in the layer's dtype."""
    found: View = weights["absorb"] or weights["kv_b"]
    return found


@stage("qkv_a_gemm")
def qkv_a(step: Step) -> None:
    step.qkv = step.project(step.given.hidden, "qkv_a")
    step.q_a = step.qkv[:, : step.q_rank] if step.q_rank else step.given.hidden


@stage()
def prepare(step: Step) -> None:
    sizes = dict(step.schedule._asdict(), heads_width=step.shape.heads * step.shape.value)
    step.plan = step.call("layer_prepare", qkv=step.qkv, **step.for_caching, **sizes)


@stage()
def norm(step: Step) -> None:
    if weight := step.weights["q_norm"]:
        step.q_a = step.make_input(["q_b"], "layer_q_norm", x=step.q_a, weight=weight, eps=step.shape.eps).out


@stage("qkv_a_gemm")
def q_b(step: Step) -> None:
    step.q = step.as_heads(step.project(step.q_a, "q_b"), step.shape.nope + MLA.rope)


@stage()
def rope_in_place(step: Step) -> None:
    step.call("layer_rows", x=step.q, turns=step.plan.turns, interleaved=step.shape.interleaved, out=step.q)


@stage("layer_gen_post")
def post(step: Step) -> None:
    rows = dict(x=step.attended, places=step.plan.places)
    step.heads = step.make_input(["o"], "layer_gen_post", **rows, w_uv=step.w_uv.mT).out


@stage("qkv_a_gemm")
def o(step: Step) -> None:
    step.project(step.heads.merged(1, 3), "o", step.given.out)
