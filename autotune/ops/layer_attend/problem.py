"""What the gate asks of layer_attend. It is only ever timed inside the layer."""

import torch

from ...runtime.formats import MLA
from ...runtime.signature import Shape
from ...runtime.tensors import DTYPES
from ..mla_decode import problem as decode
from ..mla_decode.problem import as_served
from ..packed_tokens import uneven_offsets
from ..problem import Expected, Tensors

__all__ = ["as_served", "expected", "inputs", "outputs"]


def inputs(shape: Shape, device: str) -> Tensors:
    attended = decode.inputs({**shape, "q_len": 1}, device)
    q, sizes = attended["q"], (shape["heads"], shape["value"], MLA.latent)
    return {
        **attended,
        "q": q[..., : MLA.latent],
        "q_rope": q[..., MLA.latent :],
        "cu_seqlens": uneven_offsets(shape["batch"], 1, shape["tokens"], device),
        "w_uv": torch.randn(sizes, dtype=q.dtype, device=device).mul_(MLA.latent**-0.5),
        "tokens": shape["tokens"],
    }


def outputs(shape: Shape, device: str) -> Tensors:
    sizes = shape["tokens"], shape["heads"], shape["value"]
    return {"out": torch.empty(sizes, dtype=DTYPES[shape["dtype"]], device=device)}


def expected(inputs: Tensors) -> dict[str, Expected]:
    """The weights have random signs, so the errors of attention's channels add up as independent ones do."""
    w_uv, bounds = inputs["w_uv"].float().mT, inputs["cu_seqlens"].long()
    attended = decode.expected({**inputs, "q": torch.cat([inputs["q"], inputs["q_rope"]], -1)})["out"]
    value = torch.einsum("bhc,hcv->bhv", attended.value[:, 0], w_uv)
    tolerance = torch.einsum("bhc,hcv->bhv", attended.tolerance[:, 0].square(), w_uv.square()).sqrt_()
    tolerance += value.abs() * torch.finfo(inputs["q"].dtype).eps / 2
    out, served = value.new_zeros((2, inputs["tokens"], *value.shape[1:])), bounds.diff() > 0
    out[:, bounds[:-1][served]] = torch.stack([value, tolerance])[:, served]
    return {"out": Expected(*out)}
