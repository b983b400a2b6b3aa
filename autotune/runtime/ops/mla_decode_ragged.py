"""decode_groups, then mla_decode between two launches of its own kernel, which moves rows into the groups and back."""

from typing import Any

from ..declare import ACTIVATIONS, CACHED, Described, Flag, In, InOut, Op, Out, Pair, least
from ..formats import MLA, PAGE_SIZE
from ..signature import MAX_POSITIONS, Shape
from ..views import View, padded
from . import decode_groups, mla_decode
from .decode_groups import group_count, in_groups, pieces, span_for, table_width

SHARED = mla_decode.OP.arguments


def attend(program: Any, c: Described) -> None:
    """A batch-invariant call has a group for each token, which then gets the bits of a decode step."""
    if not (c.tokens and c.batch and c.heads):
        return
    options = {name: c[name] for name in ("kv_cache", "softmax_scale", "causal", "batch_invariant")}
    options |= dict(max_seq_len=c.kv_len, kv_scale=(c.kv_scale or c.kv_factor) if c.kv_cache.itemsize == 1 else None)

    def move(sources: View, is_back: bool, *tensors: View) -> None:
        named = dict(zip(("wide", "narrow", "wide_out", "narrow_out"), tensors, strict=True))
        program.launch(program.describe(OP, dict(named, sources=sources.merged(0, 2), is_back=is_back)))

    for groups in in_groups(
        program, c.heads, block_table=c.block_table, cu_seqlens=c.cu_seqlens_q, seq_lens=c.seq_lens, tokens=c.tokens,
        kv_len=c.kv_len, page_size=c.page_size, span=1 if c.batch_invariant else span_for(c.heads), causal=c.causal,
    ):  # fmt: skip
        rows = (q := program.temporary(c.dtype, (*groups.sources.shape, c.heads, MLA.width))).merged(0, 2)
        parts = (c.q[..., : MLA.latent], c.q_rope[..., -MLA.rope :], rows[..., : MLA.latent], rows[..., MLA.latent :])
        move(groups.sources, False, *parts)
        made = program.call("mla_decode", q=q, block_table=groups.table, seq_lens=groups.lengths, **options)
        move(groups.sources, True, made.out.merged(0, 2), made.lse.merged(0, 2)[..., None], c.out, c.lse[..., None])


def scratch(dispatchers: Any, shape: Shape) -> int:
    """The buffers of the largest piece, and the most that mla_decode takes beside them."""
    sizes = {**OP.defaults, **shape}
    if missing := [name for name in OP.sizes if name not in sizes]:
        raise TypeError(f"the shape lacks {' and '.join(missing)}. {OP.name} takes {', '.join(OP.names)}.")
    tokens, heads, is_invariant = sizes.pop("tokens"), sizes["heads"], sizes.pop("batch_invariant", False)
    if not (tokens and heads and sizes["batch"]):
        return 0
    span, width = 1 if is_invariant else span_for(heads), table_width(sizes["kv_len"], sizes["page_size"])
    counts = {one.stop - one.start for one in pieces(group_count(tokens, sizes["batch"], span), heads, span, width)}
    of_a_group = 4, 4 * span, 4 * width, *(span * heads * size for size in (2 * MLA.width, 2 * MLA.latent, 4))
    calls = (sizes | {"batch": count, "q_len": span} for count in counts)
    attending = max(dispatchers["mla_decode"].scratch_bytes(call, is_invariant) for call in calls)
    return int(sum(padded(max(counts) * size) for size in of_a_group) + padded(attending))


FUNCTION = Op(
    "mla_decode_ragged",
    doc="""`mla_decode` for packed q [T, H, 576], or its pair. Gives out [T, H, 512] and lse [T, H].

    Sequence b has the rows `cu_seqlens_q[b]` up to `cu_seqlens_q[b + 1]`, which are the last of its `seq_lens[b]`
    tokens. A row that is in no sequence is not written.
    """,
    arguments=dict(
        q=Pair(
            "dtype", "tokens heads _width", "q_token_stride q_head_stride",
            rope=In("dtype", "tokens heads _rope", "rope_token_stride rope_head_stride"),
        ),
        **{name: SHARED[name] for name in ("kv_cache", "block_table", "seq_lens")},
        cu_seqlens_q=In("int32", "batch+1"),
        **{name: SHARED[name] for name in ("softmax_scale", "causal", "kv_scale", "max_seq_len", "batch_invariant")},
        out=Out("dtype", "tokens heads _latent", "out_token_stride out_head_stride"),
        lse=Out("fp32", "tokens heads", "lse_token_stride lse_head_stride"),
    ),
    # One more is poison.
    derived=dict(kv_len=lambda c: least(mla_decode.OP.derived["kv_len"](c), MAX_POSITIONS - 1)),
    forms=CACHED,
    promises=decode_groups.OP.promises,
    steps=attend,
)  # fmt: skip
OP = Op(
    "mla_decode_ragged",
    front=FUNCTION,
    arguments=dict(
        wide=In("dtype", f"_rows heads {MLA.latent}", "wide_stride wide_head_stride", aligned=True),
        narrow=In("narrow_dtype", "_rows heads width", "narrow_stride narrow_head_stride"),  # RoPE channels, or an LSE
        sources=In("int32", "rows"),  # the token in each row of the groups, or -1
        is_back=Flag(),
        wide_out=InOut("dtype", f"_out_rows heads {MLA.latent}", "wide_out_stride wide_out_head_stride", aligned=True),
        narrow_out=InOut("narrow_dtype", "_out_rows heads width", "narrow_out_stride narrow_out_head_stride"),
    ),
    forms=[{**form, "narrow_dtype": other or form["dtype"]} for form in ACTIVATIONS for other in ("", "fp32")],
    keys=("dtype",),
    axes=("rows",),
    sizes=("heads", "tokens", "batch", "kv_len", "page_size"),
    defaults=dict(page_size=PAGE_SIZE),
    tuned=False,
    calls=("decode_groups", "mla_decode"),
    scratch=scratch,
    reference="groups.move",
)
