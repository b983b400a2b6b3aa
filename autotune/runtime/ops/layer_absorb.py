"""The absorb products of a mixed call, which also move the rows between the packed layout and mla_decode's groups."""

from ..declare import ACTIVATIONS, Flag, In, InOut, Op
from ..formats import MLA

OP = Op(
    "layer_absorb",
    doc="""Takes the packed queries x [T, H, width + 64] to the groups' rows, out [groups * span, H, 576].

    With `is_back`, it takes attention's x [groups * span, H, 512] to the packed out [T, H, width]. `sources` has the
    token in each row, or -1. A group whose length is 0 is passed over, so the work follows what the device has chosen.
    """,
    arguments=dict(
        x=In("dtype", "_x_rows heads _x_width", "x_stride x_head_stride", aligned=True),
        weight=In("dtype", f"heads width {MLA.latent}", "weight_head_stride weight_stride", aligned=True),
        sources=In("int32", "_groups span"),
        lengths=In("int32", "_groups"),
        is_back=Flag(),
        out=InOut("dtype", "_out_rows heads _out_width", "out_stride out_head_stride", aligned=True, is_result=True),
    ),
    derived=dict(rows=lambda c: c._groups * c.span),
    forms=ACTIVATIONS,
    keys=("width", "dtype"),
    axes=("heads", "rows"),
    tuned=False,
    reference="layer.absorb",
)
