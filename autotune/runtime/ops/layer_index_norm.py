"""The norm before q_b_proj in a layer with an indexer, beside the indexer's product with the hidden states."""

from ..declare import In, Op, Out, cdiv
from .layer_q_norm import OP as NORM

PART_COLUMNS = 1024

OP = Op(
    "layer_index_norm",
    doc="""As `layer_q_norm`, and multiplies hidden [T, D] by index_kw [N, D].

    `parts` has the sums over each 1024 columns, and zeros from N up to a multiple of 32. No earlier kernel may still be
    writing `index_kw`.
    """,
    arguments=dict(
        hidden=In("dtype", "tokens hidden_size", "hidden_stride", aligned=True),
        index_kw=In("dtype", "channels hidden_size", aligned=True),
        **NORM.arguments,
        parts=Out("fp32", "tokens part_count part_width"),
    ),
    derived=dict(
        _groups=NORM.derived["_groups"],
        part_count=lambda c: cdiv(c.hidden_size, PART_COLUMNS),
        part_width=lambda c: 32 * cdiv(c.channels, 32),
    ),
    check=NORM.check,
    forms=NORM.forms,
    facts=NORM.facts,
    keys=("channels", "hidden_size", *NORM.keys),
    axes=NORM.axes,
    tuned=False,
)
