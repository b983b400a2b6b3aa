"""The norm before the layer's q_b_proj, which also quantises for e4m3 weights."""

from ..arguments import Argument
from ..declare import ACTIVATIONS, Described, Flag, In, Op, Out, bytes_of, cdiv
from ..formats import GROUP
from .layer_prepare import FLOATS

MOST_RANK = 2048
# A kernel that makes a projection's input gives 16 bits, or the codes and scales that quantize_fp8 would make of those.
FOR_PROJECTION = [{**form, "out_dtype": narrow or form["dtype"]} for narrow in ("", "fp8") for form in ACTIVATIONS]


def projection_input(dims: str) -> dict[str, Argument]:
    """The arguments that such a kernel ends with."""
    scales = Out("fp32", "tokens _groups", when=lambda c: c.out_bytes == 1)
    return dict(quantizes=Flag(), ue8m0=Flag(), out=Out("out_dtype", dims), scales=scales)


def choose_form(c: Described) -> None:
    c["out_dtype"] = "fp8" if c.quantizes else c.dtype


OP = Op(
    "layer_q_norm",
    doc="""Gives the RMS norm of x [T, K], times `weight`. With `quantizes`, it gives codes and their scales.

    No earlier kernel may still be writing `weight`. No later one may start before all earlier ones have ended.
    """,
    arguments=dict(
        x=In("dtype", "tokens k", "x_stride", aligned=True),
        weight=In("fp32", "k", aligned=True),
        eps=FLOATS["eps"],
        **projection_input("tokens k"),
    ),
    derived=dict(_groups=lambda c: cdiv(c.k, GROUP)),
    check=choose_form,
    forms=FOR_PROJECTION,
    facts=dict(out_bytes=bytes_of("out_dtype")),
    keys=("k", "dtype", "out_dtype"),
    axes=("tokens",),
    tuned=False,
)
