"""The layer's step after QKV-A. It checks the promises, norms q_a in place, caches the keys and plans attention."""

from ..declare import CACHED, Cache, Described, Flag, In, InOut, Op, Out, Real, Scale, Size, bytes_of
from ..formats import FORMATS, PAGE_SIZE
from ..layer import MIXED_GLUE
from ..layer.promises import PROMISES
from ..scalars import checked_eps
from ..signature import MAX_POSITIONS

BATCH = dict(
    block_table=In("int32", "batch _max_pages", "table_stride"),
    cu_seqlens=In("int32", "batch+1"),
    seq_lens=In("int32", "batch"),
)
FLOATS = dict(eps=Real(checked=checked_eps), rope_factor=Real())


def absorbs(c: Described) -> bool:
    return bool(c.is_mixed or not c.passes)


def is_even(c: Described) -> bool:
    return not (c.span if c.is_mixed else c.passes)


OP = Op(
    "layer_prepare",
    arguments=dict(
        qkv=InOut("dtype", "tokens _n", "qkv_stride", aligned=True),  # q_a, any padding, and the key's channels
        q_norm=In("fp32", "_q_rank", aligned=True, optional=True),
        kv_norm=In("fp32", "_latent", aligned=True),
        frequencies=In("int32", "_rope"),  # from `fixed_point`
        kv_cache=Cache(formats=FORMATS, aligned=False, is_written=True),
        **BATCH,
        **FLOATS,
        kv_scale=Scale(of="kv_cache"),
        interleaved=Flag(True),
        heads_width=Size(0),  # of one token's result of attention
        **{name: Size(0) for name in ("kv_len", "q_len", "total", "chunk", "passes", "decode_len", "span")},
        prefill_len=Size(MAX_POSITIONS),
        is_mixed=Flag(),  # these two and the sizes above are a Schedule
        is_loose=Flag(),
        turns=Out("fp32", "tokens _rope"),  # each token's cosines, then its sines
        # For the expanded form: gather_mla's cu_seqlens and starts, and room for attention with padding's rows zeroed.
        spans=Out("int32", "passes 2 batch+1", when=lambda c: c.passes),
        heads=Out("dtype", "tokens heads_width", when=lambda c: c.passes or c.is_mixed),
        # For a mixed call: cu_seqlens for each pass, cut to the rows from its first sequence to its last.
        queries=Out("int32", "passes batch+1", when=lambda c: c.is_mixed and c.passes),
        # For the absorbed form, whose even layout has q_len rows for each sequence, or decode_len in a mixed call.
        sources=Out("int32", "_even_rows", when=is_even),  # the token in each row, or -1
        # 0 with no new token, and kv_len + 1 after a broken promise
        lengths=Out("int32", "batch", when=absorbs),
        decode_lengths=Out("int32", "batch", when=lambda c: c.is_mixed),  # the same, with 0 for one that is expanded
        places=Out("int32", "tokens", when=absorbs),  # each token's row among q_len for each sequence, or -1
    ),
    derived=dict(
        q_rank=lambda c: 0 if c.q_norm is None else c._q_rank,
        _even_rows=lambda c: c.batch * (c.decode_len if c.is_mixed else c.q_len),
        aligned=lambda c: bool(c._rows_aligned and c.heads_width % 8 == 0 and c.q_rank % 8 == 0),
        holds_scales=lambda c: c._format.holds_scales,
        scale_on_device=lambda c: c.kv_scale is not None,
    ),
    forms=CACHED,
    facts=dict(kv_bytes=bytes_of("kv_dtype")),
    keys=("page_size", "dtype", "kv_dtype"),
    axes=("batch", "tokens"),
    defaults=dict(batch=1, page_size=PAGE_SIZE),
    dense=lambda s: dict(_n=FORMATS[0].width),
    tuned=False,
    brings=MIXED_GLUE,
    promises=PROMISES,
    reference="layer.prepare",
)
