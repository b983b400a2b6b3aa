import itertools
from typing import Any

from ..declare import ACTIVATIONS, Described, In, Op, Out

ROWS = "batch tokens heads"  # the leading dimensions that one launch walks


def in_launches(program: Any, c: Described) -> None:
    """Further leading dimensions cost a launch for each of their entries."""
    lacking = (None,) * (3 - len(c._rows))
    for index in itertools.product(*map(range, c._rows[:-3])):
        program.launch(program.describe(OP, {name: c[name][index + lacking] for name in FUNCTION.tensors}))


def strides(of: str) -> str:
    return f"{of}_batch_stride {of}_token_stride {of}_head_stride"


FUNCTION = Op(
    "merge_states",
    doc="""Gives the attention over both sets of keys, from each set's out [..., width] and lse [...].

    A part whose lse is infinite, of either sign, is empty, and its out may hold anything. Two empty parts give 0
    and -inf. `out` and `lse` may be those of either part.
    """,
    arguments=dict(
        out_a=In("dtype", "*_rows width"),
        lse_a=In("fp32", "*_rows", any_strides=True),
        out_b=In("dtype", "*_rows width"),
        lse_b=In("fp32", "*_rows", any_strides=True),
        out=Out("dtype", "*_rows width", may_be="out_a out_b"),
        lse=Out("fp32", "*_rows", any_strides=True, may_be="lse_a lse_b"),
    ),
    forms=ACTIVATIONS,
    steps=in_launches,
)
OP = Op(
    "merge_states",
    front=FUNCTION,
    arguments=dict(
        out_a=In("dtype", f"{ROWS} width", strides("a"), aligned=True),
        lse_a=In("fp32", ROWS, strides("lse_a")),
        out_b=In("dtype", f"{ROWS} width", strides("b"), aligned=True),
        lse_b=In("fp32", ROWS, strides("lse_b")),
        within=In("int32", "_offsets", optional=True),  # tokens before its first entry, or from its last on, are left
        out=Out("dtype", f"{ROWS} width", strides("out"), aligned=True),
        lse=Out("fp32", ROWS, strides("lse")),
    ),
    derived=dict(offsets=lambda c: 0 if c.within is None else c._offsets),
    forms=ACTIVATIONS,
    keys=("dtype",),
    axes=("width", "heads", "tokens"),
    defaults=dict(width=128),
    tuned=False,
    needs=f"{ROWS} width",
    reference="prefill.merge",
)
