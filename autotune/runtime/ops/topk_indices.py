from ..declare import Described, In, Op, Out, Size, least
from ..formats import PAGE_SIZE, TOP_K
from ..promises import lengths_fit

LENGTHS = lengths_fit("topk_indices", "block_table addresses")
MAX_SIZE = 1 << 30  # of a row, of k and of a page: kernels add them in 32 bits


def check(c: Described) -> None:
    if c.has_ids and not c.has_table:
        raise ValueError("seq_ids picks rows of block_table, but there is none. Pass block_table too.")
    if c.has_table and not c.has_ids and c.table_rows < c.tokens:
        raise ValueError(
            f"block_table has {c.table_rows} rows, but logits has {c.tokens}. "
            "Pass seq_ids, to say which row of the table each token uses."
        )


OP = Op(
    "topk_indices",
    doc="""Gives [T, k]: the columns of the k largest of logits[t, starts[t]:ends[t]] in ascending order, then -1.

    Ties go to the lower column, and NaN ranks lowest. With `block_table` they are cache slots instead, of position
    column - start in the table's row `seq_ids[t]`, by default t.
    """,
    arguments=dict(
        logits=In("fp32", "tokens kv_len", "logits_stride"),
        ends=In("int32", "tokens"),
        k=Size(),
        starts=In("int32", "tokens", optional=True),
        block_table=In("int32", "_batch _max_pages", "table_stride", optional=True),
        page_size=Size(PAGE_SIZE),
        seq_ids=In("int32", "tokens", optional=True),
        out=Out("int32", "tokens k", "out_stride"),
    ),
    positional="logits ends k",
    derived=dict(
        has_starts=lambda c: c.starts is not None,
        has_table=lambda c: c.block_table is not None,
        has_ids=lambda c: c.seq_ids is not None,
        table_rows=lambda c: c._batch if c.has_table else 0,
        # The positions that a row of the table addresses, or kv_len if that is less.
        reach=lambda c: least(c._max_pages * c.page_size, c.kv_len) if c.has_table else c.kv_len,
        _has_rows=lambda c: not c.has_table or c.table_rows,
    ),
    limits=dict(kv_len=(0, MAX_SIZE), k=(0, MAX_SIZE), page_size=(1, MAX_SIZE)),
    check=check,
    keys=("k",),
    axes=("tokens", "kv_len"),
    defaults=dict(k=TOP_K),
    lenders=dict(k=TOP_K),
    promises=(LENGTHS,),
    needs="tokens k reach _has_rows",
    reference="topk.topk",
)
