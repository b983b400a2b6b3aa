"""The layer's fused step from attention's output to o_proj's input."""

from ..declare import In, Op, bytes_of
from ..formats import GROUP, MLA
from .layer_q_norm import FOR_PROJECTION, choose_form, projection_input

OP = Op(
    "layer_gen_post",
    doc="""Takes the rows of x [R, H, 512] that `places` [T] names through w_uv [H, V, 512], with zeros for -1.

    Gives out [T, H, V]. With `quantizes`, those are codes and come with scales. No earlier kernel may still be
    writing `w_uv`.
    """,
    arguments=dict(
        x=In("dtype", f"rows heads {MLA.latent}", "x_stride"),
        places=In("int32", "tokens"),
        w_uv=In("dtype", f"heads value {MLA.latent}", "w_uv_stride"),
        **projection_input("tokens heads value"),
    ),
    derived=dict(_groups=lambda c: c.heads * c.value // GROUP, head_rows=lambda c: c.heads * c.tokens),
    check=choose_form,
    forms=FOR_PROJECTION,
    facts=dict(out_bytes=bytes_of("out_dtype")),
    keys=("heads", "value", "dtype", "out_dtype"),
    axes=("rows", "tokens"),
    tuned=False,
)
