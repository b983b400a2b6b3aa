from ..declare import Described, Flag, In, IndexCache, Op, Out, Size, cdiv, least
from ..formats import INDEX, PAGE_SIZE
from ..promises import lengths_fit
from .indexer_logits import MAX_COLUMNS

LENGTHS = lengths_fit("paged_indexer_logits")


def check(c: Described) -> None:
    if c._columns > MAX_COLUMNS:
        source = "block_table" if c.max_seq_len is None else "max_seq_len"
        raise ValueError(f"{source} asks for {c._columns} columns of logits. Keep it to {MAX_COLUMNS}.")


OP = Op(
    "paged_indexer_logits",
    doc="""`indexer_logits` of q [B, S, heads, 128] on the cache that `append_indexer_k` fills: [B * S, max_seq_len].

    `seq_lens` counts the S new tokens too. Row b * S + s holds junk from column seq_lens[b] - S + s + 1 on.
    With `batch_invariant=True`, a logit's bits do not depend on the other sequences, on S or on `max_seq_len`.
    """,
    arguments=dict(
        q=In("fp8", f"batch q_len heads {INDEX.width}", "q_batch_stride q_token_stride q_head_stride", aligned=True),
        k_cache=IndexCache(),
        weights=In("fp32", "batch q_len heads | _tokens heads", "weights_batch_stride weights_token_stride"),
        block_table=In("int32", "batch _max_pages", "table_stride"),
        seq_lens=In("int32", "batch"),
        max_seq_len=Size(None),
        batch_invariant=Flag(),
        out=Out("fp32", "_tokens _columns", "out_stride"),
    ),
    derived=dict(
        page_size=lambda c: c._page_size,
        q_aligned=lambda c: bool(c.q.rows_are_aligned),
        _tokens=lambda c: c.batch * c.q_len,
        _columns=lambda c: c._max_pages * c.page_size if c.max_seq_len is None else c.max_seq_len,
        kv_len=lambda c: least(c._columns, c._max_pages * c.page_size) if c._pages else 0,
        _weights=lambda c: c.weights if c.weights.shape[2:] else c.weights.unflatten(0, (c.batch, c.q_len)),
        weights_batch_stride=lambda c: c._weights.strides[0],
        weights_token_stride=lambda c: c._weights.strides[1],
    ),
    limits=dict(heads=(1, None)),
    check=check,
    keys=("page_size",),
    axes=("heads", "q_len", "batch", "kv_len"),
    defaults=dict(q_len=1, page_size=PAGE_SIZE),
    lenders=dict(page_size=PAGE_SIZE),
    dense=lambda s: dict(_max_pages=cdiv(s["kv_len"], max(s["page_size"], 1)), max_seq_len=s["kv_len"]),
    promises=(LENGTHS,),
    needs="_tokens kv_len",
    reference="indexer.paged_logits",
)
