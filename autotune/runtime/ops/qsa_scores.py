from ..declare import ACTIVATIONS, In, Op, Out, Size, cdiv, least, most
from ..signature import Shape
from . import _qsa as qsa


def usual_pairs(head_dim: int) -> int:
    return min(qsa.ROTARY_PAIRS, head_dim // 16 * 8) or head_dim // 2


def dense(shape: Shape) -> Shape:
    """All requests share their tables."""
    tokens, kv_len, pairs = shape["batch"] * shape["q_len"], shape["kv_len"], usual_pairs(shape["head_dim"])
    shared = dict(cos_batch_stride=0, sin_batch_stride=0)
    return dict(shared, tokens=tokens, _blocks=kv_len // qsa.RATIO, _positions=kv_len, pairs=pairs)


INPUTS = dict(
    q=In("dtype", "tokens heads head_dim", "q_token_stride q_head_stride", aligned=True),
    block_keys=In("dtype", *qsa.KEYS, aligned=True),
    **qsa.shared_arguments(aligned=True),
    max_seq_len=Size(None),
)

OP = Op(
    "qsa_scores",
    doc="""The first step of `qsa_select`. Gives float32 scores [T, min(blocks, max_seq_len // ratio)], ends, lengths.

    Token t sees lengths[t] tokens, and so ends[t] finished blocks. Its later scores are junk.
    """,
    arguments=dict(
        INPUTS,
        out=Out("fp32", "rows _columns", "out_stride"),
        ends=Out("int32", "rows"),
        lengths=Out("int32", "rows"),
    ),
    positional="q block_keys cu_seqlens seq_lens",
    derived=dict(
        qsa.DERIVED,
        first_row=lambda c: 0,  # the outputs are for `rows` tokens from this one on. qsa_select gives its own.
        rows=lambda c: c.tokens,
        q_len=lambda c: cdiv(c.tokens, most(c.batch, 1)),  # the mean tokens of a request
        _bound=lambda c: qsa.MAX_SIZE if c.max_seq_len is None else c.max_seq_len,
        kv_len=lambda c: least(c._bound, c.longest),
        _columns=lambda c: least(c._blocks, c._bound // most(c.ratio, 1)),
        aligned=lambda c: bool(c._rows_aligned and c.pairs % 8 == 0),
    ),
    limits=dict(qsa.LIMITS, heads=(1, None)),
    check=qsa.check_tables,
    forms=ACTIVATIONS,
    keys=("head_dim", "dtype"),
    axes=("heads", "q_len", "batch", "kv_len"),
    defaults=dict(q_len=1, heads=qsa.HEADS, head_dim=qsa.HEAD_DIM),
    dense=dense,
    promises=qsa.SCORING,
    needs="rows batch",
    reference="qsa.score",
)
