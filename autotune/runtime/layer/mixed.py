"""A dense layer's call in which the device gives each sequence one of the two forms. Nothing here needs torch."""

import functools
from collections.abc import Callable

from ..formats import MLA
from ..ops.decode_groups import in_groups
from ..views import View
from .chain import Chain, stage
from .expanded import passes
from .step import Step, o, prepare, q_b, qkv_a, rope_in_place


@stage()
def decodes(step: Step) -> None:
    """It follows the passes, which give zeros to an absorbed sequence that lies between two of theirs."""
    given, lengths, span = step.given, step.plan.decode_lengths, step.schedule.span
    if not span:
        absorbed(step, even_rows(step), lengths, functools.partial(_decode, step, lengths, given.block_table))
        return
    for groups in in_groups(
        step.program, step.shape.heads, cu_seqlens=given.cu_seqlens, seq_lens=lengths, tokens=step.tokens,
        block_table=given.block_table, kv_len=step.kv_len, page_size=given.page_size, span=span,
    ):  # fmt: skip
        absorbed(step, groups.sources, groups.lengths, functools.partial(_decode, step, groups.lengths, groups.table))


def even_rows(step: Step) -> View:
    """The token in each of a sequence's decode_len rows, or -1."""
    rows: View = step.plan.sources.unflatten(0, (step.batch, step.schedule.decode_len))
    return rows


def absorbed(step: Step, sources: View, lengths: View, attend: Callable[[View], View]) -> None:
    """Fills the heads of the groups that have a length. `attend` takes [groups, span, H, 576] to [rows, H, 512]."""
    rows = dict(sources=sources, lengths=lengths)
    query = step.program.temporary(step.q.dtype, (*sources.shape, step.shape.heads, MLA.width))
    step.call("layer_absorb", x=step.q, weight=step.w_uk, **rows, out=query.merged(0, 2))
    step.call("layer_absorb", x=attend(query), weight=step.w_uv.mT, **rows, is_back=True, out=step.heads)


def _decode(step: Step, lengths: View, table: View, query: View) -> View:
    attended: View = step.call(
        "mla_decode", q=query, **step.cache | dict(block_table=table), seq_lens=lengths, max_seq_len=step.kv_len,
        softmax_scale=step.shape.softmax_scale,
    ).out  # fmt: skip
    return attended.merged(0, 2)


MIXED = Chain(qkv_a, prepare, q_b, rope_in_place, passes, decodes, o)
