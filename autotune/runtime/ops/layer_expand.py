"""gather_mla and the product with kv_b_proj in one launch, whose work follows the rows that the device has."""

from ..declare import CACHED, Cache, In, Op, Out, Scale, Size, bytes_of
from ..formats import MLA, MLA_FP8

OP = Op(
    "layer_expand",
    doc="""Gives the latents times weight.T, and the RoPE channels, of the rows that gather_mla would copy.

    The offsets are layer_prepare's, so they start at 0 and stay within `rows`. Later rows are not written.
    """,
    arguments=dict(
        kv_cache=Cache(formats=(MLA, MLA_FP8)),
        block_table=In("int32", "batch table_width", "table_stride"),
        cu_seqlens=In("int32", "batch+1"),
        starts=In("int32", "batch"),
        weight=In("dtype", "n _latent", "weight_stride", aligned=True),
        kv_scale=Scale(of="kv_cache"),
        rows=Size(),
        out=Out("dtype", "rows n", aligned=True),
        rope=Out("dtype", "rows _rope", aligned=True),
    ),
    derived=dict(scale_on_device=lambda c: c.kv_scale is not None),
    forms=CACHED,
    facts=dict(kv_bytes=bytes_of("kv_dtype")),
    keys=("n", "dtype", "kv_dtype"),
    axes=("rows",),
    tuned=False,
    reference="layer.expand",
)
