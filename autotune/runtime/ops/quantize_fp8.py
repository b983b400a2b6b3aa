from typing import Any

from ..declare import ACTIVATIONS, Described, Flag, In, Op, Out, cdiv
from ..formats import GROUP

GROUPS = dict(_groups=lambda c: cdiv(c.k, GROUP))


def as_rows(program: Any, c: Described) -> None:
    """A tensor whose rows no one stride leads through is stood in for by a contiguous one."""
    given, leading = {name: c[name] for name in ("x", "out", "scales")}, len(c._rows)
    copies = {
        name: program.temporary(view.dtype, view.shape)
        for name, view in given.items()
        if not view.has_one_stride(0, leading)
    }
    if "x" in copies:
        program.copy(copies["x"], c.x)
    rows = {name: view[None].merged(0, leading + 1) for name, view in (given | copies).items()}
    program.launch(program.describe(OP, {**rows, "ue8m0": c.ue8m0}))
    for name in sorted(copies.keys() - {"x"}):
        program.copy(given[name], copies[name])


FUNCTION = Op(
    "quantize_fp8",
    doc="""Gives x [..., K] as e4m3 codes, and the float32 scales [..., ceil(K / 128)] that they are multiplied by.

    A scale is max(amax, 1e-4) / 448 over its 128 channels. With `ue8m0` it is raised to a power of two.
    """,
    arguments=dict(
        x=In("dtype", "*_rows k"), ue8m0=Flag(), out=Out("fp8", "*_rows k"), scales=Out("fp32", "*_rows _groups")
    ),
    derived=GROUPS,
    forms=ACTIVATIONS,
    steps=as_rows,
)
OP = Op(
    "quantize_fp8",
    front=FUNCTION,
    arguments=dict(
        x=In("dtype", "m k", "x_stride", aligned=True),
        ue8m0=Flag(),
        out=Out("fp8", "m k", "out_stride", aligned=True),
        scales=Out("fp32", "m _groups", "scales_stride"),
    ),
    derived=GROUPS,
    forms=ACTIVATIONS,
    keys=("dtype",),
    axes=("k", "m"),
    tuned=False,
    needs="m k",
    reference="codes.quantize",
)
