"""A dense layer's call in which the device gives each sequence one of the two forms. Nothing here needs torch."""

from ..formats import MLA
from ..ops.decode_groups import in_groups
from ..views import View
from .chain import Chain, stage
from .expanded import passes
from .step import Step, o, prepare, q_b, qkv_a, rope_in_place


@stage()
def decodes(step: Step) -> None:
    """It follows the passes, which give zeros to an absorbed sequence that lies between two of theirs."""
    plan, given, schedule = step.plan, step.given, step.schedule
    if not schedule.span:
        _attend(step, plan.sources.unflatten(0, (step.batch, schedule.decode_len)), plan.lengths, given.block_table)
        return
    for groups in in_groups(
        step.program, step.shape.heads, cu_seqlens=given.cu_seqlens, seq_lens=plan.lengths, tokens=step.tokens,
        block_table=given.block_table, kv_len=step.kv_len, page_size=given.page_size, span=schedule.span,
    ):  # fmt: skip
        _attend(step, groups.sources, groups.lengths, groups.table)


def _attend(step: Step, sources: View, lengths: View, table: View) -> None:
    shape, rows = step.shape, dict(sources=sources, lengths=lengths)
    query = step.program.temporary(step.q.dtype, (*sources.shape, shape.heads, MLA.width))
    step.call("layer_absorb", x=step.q, weight=step.w_uk, **rows, out=query.merged(0, 2))
    attended = step.call(
        "mla_decode", q=query, **step.cache | dict(block_table=table), seq_lens=lengths, max_seq_len=step.kv_len,
        softmax_scale=shape.softmax_scale,
    ).out  # fmt: skip
    step.call("layer_absorb", x=attended.merged(0, 2), weight=step.w_uv.mT, **rows, is_back=True, out=step.heads)


MIXED = Chain(qkv_a, prepare, q_b, rope_in_place, passes, decodes, o)
