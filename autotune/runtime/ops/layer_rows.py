"""The layer's move between packed and even rows, and its RoPE."""

from ..declare import ACTIVATIONS, Flag, In, Op, Out
from ..formats import MLA

OP = Op(
    "layer_rows",
    doc="""Gives the rows of x [T, H, width] that `sources` names, with zeros for -1. With no `sources`, `out` is x.

    The last 64 channels of each head are turned by `turns` [T, 64], if there are any.
    """,
    arguments=dict(
        x=In("dtype", "_rows heads width", "x_stride", aligned=True),
        sources=In("int32", "tokens", optional=True),
        turns=In("fp32", f"_rows {MLA.rope}", optional=True),
        interleaved=Flag(True),
        out=Out("dtype", "tokens heads width", "out_stride", aligned=True, may_be="x"),
    ),
    derived=dict(has_sources=lambda c: c.sources is not None, has_turns=lambda c: c.turns is not None),
    forms=ACTIVATIONS,
    keys=("width", "dtype"),
    axes=("heads", "tokens"),
    dense=lambda s: dict(turns=True),
    tuned=False,
    reference="layer.move_rows",
)
