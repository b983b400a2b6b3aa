"""A dense layer's expanded form, in which cached rows become keys and values for each head. No torch here."""

import math

from ..formats import MLA
from ..ops.merge_states import OP as MERGE
from ..views import View
from .chain import Chain, stage
from .step import Step, o, prepare, q_b, qkv_a, rope_in_place, wide_kv_b


@stage()
def passes(step: Step) -> None:
    """In a mixed call there may be none, and each touches only the rows from its first sequence to its last."""
    program, plan, count = step.program, step.plan, step.schedule.passes
    step.heads = plan.heads.unflatten(1, (step.shape.heads, step.shape.value))
    if count <= 1:
        if count:
            _one_pass(step, 0, step.heads, None)
        return
    logs, part = program.temporary("fp32", (2, *step.q.shape[:2])), program.temporary(step.q.dtype, step.heads.shape)
    if not plan.queries:
        program.fill(logs, -math.inf)  # as they stay for padding
    _one_pass(step, 0, step.heads, logs[0])
    out, lse = step.heads[None], logs[:1]
    for number in range(1, count):
        _one_pass(step, number, part, logs[1])
        parts = dict(out_a=out, lse_a=lse, out_b=part[None], lse_b=logs[1:], out=out, lse=lse)
        program.launch(program.describe(MERGE, dict(parts, within=plan.queries and plan.queries[number])))


def _one_pass(step: Step, number: int, out: View, lse: View | None) -> None:
    shape, plan = step.shape, step.plan
    product, rope = _expand(step, number)
    kv = step.as_heads(product, shape.nope + shape.value)
    step.call(
        "mla_prefill", q=step.q, k=(kv[..., : shape.nope], rope), v=kv[..., shape.nope :],
        cu_seqlens_q=plan.queries[number] if plan.queries else step.given.cu_seqlens,
        cu_seqlens_k=plan.spans[number, 0], max_seqlen_q=step.schedule.q_len,
        softmax_scale=shape.softmax_scale, causal=number == 0, out=out, lse=lse,
    )  # fmt: skip


def _expand(step: Step, number: int) -> tuple[View, View]:
    """That pass's rows times kv_b_proj, and their RoPE channels. A tuned product's work follows the host's count."""
    schedule, spans, count = step.schedule, step.plan.spans[number], step.schedule.rows(number, step.tokens)
    cached = dict(step.cache, cu_seqlens=spans[0], starts=spans[1, :-1])
    is_tight = not schedule.is_loose or (number == 0 and schedule.passes > 1)
    if not is_tight and step.given.kv_cache.rows_are_aligned:
        made = step.call("layer_expand", **cached, weight=wide_kv_b(step.weights), rows=count)
        return made.out, made.rope
    rows = step.program.temporary(step.q.dtype, (count, MLA.width))
    step.call("gather_mla", **cached, out=rows)
    return step.project(rows[:, : MLA.latent], "kv_b"), rows[:, MLA.latent :]


EXPANDED = Chain(qkv_a, prepare, q_b, rope_in_place, passes, o)
