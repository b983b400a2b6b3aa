"""The residual add and the RMSNorm between two blocks of a transformer, as one operation."""

from torch import Tensor

from autotune.runtime.declare import ACTIVATIONS, In, Op, Out, Real


def reference(x: Tensor, residual: Tensor, weight: Tensor, eps: float, out: Tensor, total: Tensor) -> None:
    exact = x.float() + residual.float()
    out.copy_(exact * (exact.square().mean(-1, keepdim=True) + eps).rsqrt() * weight)
    total.copy_(exact)


OP = Op(
    "add_rms_norm",
    doc="""Gives RMSNorm(x + residual) * weight, and x + residual. Both are worked out in float32 and rounded once.

    To work in place, pass `out=x, total=residual`.
    """,
    arguments=dict(
        x=In("dtype", "tokens hidden", "x_stride", aligned=True),
        residual=In("dtype", "tokens hidden", "residual_stride", aligned=True),
        weight=In("dtype", "hidden", aligned=True),
        eps=Real(1e-6),
        out=Out("dtype", "tokens hidden", "out_stride", aligned=True, may_be="x"),
        total=Out("dtype", "tokens hidden", "total_stride", aligned=True, may_be="residual"),
    ),
    forms=ACTIVATIONS,
    keys=("hidden", "dtype"),
    axes=("tokens",),
    needs="tokens hidden",
    reference=reference,
)
