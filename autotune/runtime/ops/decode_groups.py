"""Lays ragged queries out for mla_decode, which takes sequences with equally many tokens.

Each sequence's new tokens are cut into groups of `span` rows, the last of which ends with the sequence. A group attends
as a sequence of its own, with its own length and row of a table. The groups of sequence b start at
(cu_seqlens[b] + b * (span - 1)) // span. That leaves room for all, and needs no running sum.
"""

from collections.abc import Iterator
from typing import Any

from ..declare import Described, Flag, In, Op, Out, Size, cdiv, most
from ..formats import MLA, PAGE_SIZE
from ..promises import offsets_ascend
from ..symbols import Number, cuts
from .mla_decode import LENGTHS

GROUP_ROWS = 64  # mla_decode takes little longer for this many query rows than to read their keys
PIECE_BYTES = 512 << 20  # of the queries, results and table rows of the groups that attend at once
OFFSETS = offsets_ascend("mla_decode", "cu_seqlens_q", "q")


def span_for(heads: Number) -> Number:
    return most(GROUP_ROWS // heads, 1)


def group_count(tokens: Number, batch: Number, span: Number) -> Number:
    return (tokens + batch * (span - 1)) // span


def table_width(kv_len: Number, page_size: Number) -> Number:
    return cdiv(kv_len, most(page_size, 1))


def absorbed_bytes(heads: Number) -> Number:
    """Of one token's queries and results in the latent space."""
    return heads * 2 * (MLA.width + MLA.latent)


def pieces(groups: Number, heads: Number, span: Number, width: Number) -> list[slice]:
    return cuts(groups, most(PIECE_BYTES // (span * absorbed_bytes(heads) + 4 * width), 1))


def in_groups(program: Any, heads: Number, **given: Any) -> Iterator[Described]:
    """Plans all the groups, a piece at a time. `given` has the arguments but for `first` and `groups`."""
    span, width = given["span"], table_width(given["kv_len"], given["page_size"])
    for piece in pieces(group_count(given["tokens"], given["seq_lens"].shape[0], span), heads, span, width):
        yield program.call(OP.name, **given, first=piece.start, groups=piece.stop - piece.start)


OP = Op(
    "decode_groups",
    arguments=dict(
        block_table=In("int32", "batch _max_pages", "table_stride"),
        cu_seqlens=In("int32", "batch+1"),
        seq_lens=In("int32", "batch"),
        tokens=Size(),
        kv_len=Size(),  # the bound on the lengths
        page_size=Size(PAGE_SIZE),
        span=Size(),
        first=Size(0),  # the number of this piece's first group
        groups=Size(),
        causal=Flag(True),
        sources=Out("int32", "groups span"),  # the token in each row, or -1
        lengths=Out("int32", "groups"),  # 0 with no token, and over kv_len after a broken promise
        table=Out("int32", "groups table_width"),  # as far as each length needs it
    ),
    derived=dict(table_width=lambda c: table_width(c.kv_len, c.page_size)),
    limits=dict(span=(1, GROUP_ROWS)),
    axes=("batch", "groups"),
    tuned=False,
    promises=(OFFSETS, LENGTHS),
    reference="groups.plan",
)
