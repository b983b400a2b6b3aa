from typing import Any

from ..declare import CACHED, Cache, Described, Flag, In, Op, Out, Pair, Real, Scale, Size, bytes_of, cdiv, least
from ..formats import MLA, MLA_FP8, PAGE_SIZE
from ..promises import lengths_fit
from ..signature import MAX_POSITIONS
from ..symbols import Number, cuts
from ..views import View

LENGTHS = lengths_fit("mla_decode")
ROWS, RAGGED = "batch q_len heads", "mla_decode_ragged"


def length_bound(kv_cache: View, block_table: View, max_seq_len: Number) -> Number:
    addressed = least(block_table.shape[1] * kv_cache.shape[1], MAX_POSITIONS) if kv_cache.shape[0] else 0
    return addressed if max_seq_len is None else least(addressed, max_seq_len)


def halved(call: Any) -> Any:
    if call.batch > 1:
        return call._replace(batch=cdiv(call.batch, 2))
    heads = cdiv(call.heads, 2)
    return call._replace(heads=heads, rows=heads * call.q_len) if call.heads > 1 else None


def in_pieces(program: Any, c: Described) -> None:
    """A batch-invariant call splits a sequence alike in any batch, so a large one runs in pieces to bound scratch."""
    if not (c.batch_invariant and program.launches(c)):
        program.launch(c)
        return
    largest = program.dispatchers[OP.name].invariant_piece(c.call(), program.card.gpu)
    for sequences in cuts(c.batch, largest.batch):
        for heads in cuts(c.heads, largest.heads):
            own = {name: c[name][sequences, :, heads] for name in ("q", "q_rope", "out", "lse")}
            own |= {name: c[name][sequences] for name in ("block_table", "seq_lens")}
            batch, _, count = own["lse"].shape
            program.launch(Described(OP, c.known | own | {"batch": batch, "heads": count, "rows": count * c.q_len}))


OP = Op(
    "mla_decode",
    doc="""Attends q [B, S, H, 576] to kv_cache [pages, page_size, 576]. Gives out [B, S, H, 512] and lse [B, S, H].

    `q` may be the pair of its 512 and 64 channels. `seq_lens` counts the S new tokens too, and may not pass
    `max_seq_len`. An e4m3 cache needs `kv_scale`. A row that sees no key gives 0 and -inf. No gradient is recorded.
    With `batch_invariant=True`, a row's bits do not depend on the other sequences, on S or on `max_seq_len`.
    With `cu_seqlens_q`, the queries are packed, and this is `mla_decode_ragged`.
    """,
    arguments=dict(
        q=Pair(
            "dtype", f"{ROWS} _width", "q_batch_stride q_token_stride q_head_stride", aligned=True,
            rope=In("dtype", f"{ROWS} _rope", "rope_batch_stride rope_token_stride rope_head_stride"),
        ),
        kv_cache=Cache(formats=(MLA, MLA_FP8)),
        block_table=In("int32", "batch _max_pages", "table_stride"),
        seq_lens=In("int32", "batch"),
        softmax_scale=Real(),
        causal=Flag(True),  # token t sees max(0, length - q_len + 1 + t) keys
        kv_scale=Scale(of="kv_cache"),
        max_seq_len=Size(None),
        batch_invariant=Flag(),
        out=Out("dtype", f"{ROWS} _latent", "out_batch_stride out_token_stride out_head_stride", aligned=True),
        lse=Out("fp32", ROWS, "lse_batch_stride lse_token_stride lse_head_stride"),
    ),
    derived=dict(
        rows=lambda c: c.heads * c.q_len,  # the query rows that share one sequence's keys
        kv_len=lambda c: length_bound(c.kv_cache, c.block_table, c.max_seq_len),
        aligned=lambda c: bool(c._rows_aligned and c.page_stride and c.slot_stride),
        scale_on_device=lambda c: c.kv_scale is not None,
    ),
    forms=CACHED,
    facts=dict(kv_bytes=bytes_of("kv_dtype")),
    keys=("page_size", "dtype", "kv_dtype"),
    axes=("rows", "batch", "kv_len"),
    sizes=("heads", "q_len", "batch", "kv_len"),
    defaults=dict(q_len=1, page_size=PAGE_SIZE),
    lenders=dict(page_size=PAGE_SIZE),
    dense=lambda s: dict(_max_pages=(width := cdiv(s["kv_len"], max(s["page_size"], 1))), pages=s["batch"] * width),
    promises=(LENGTHS,),
    needs="batch rows kv_len",
    reference="decode.decode",
    steps=in_pieces,
    halved=halved,
    brings=(RAGGED,),
    overloads=dict(cu_seqlens_q=RAGGED),
)  # fmt: skip
