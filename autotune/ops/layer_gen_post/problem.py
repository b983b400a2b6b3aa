"""What the gate asks of layer_gen_post. It is only ever timed inside the layer."""

import random

import torch

from ...runtime.formats import GROUP, MLA
from ...runtime.reference.codes import quantized
from ...runtime.signature import Shape
from ...runtime.tensors import DTYPES
from ..mla_decode.problem import as_served
from ..problem import Expected, Tensors

__all__ = ["as_served", "expected", "inputs", "outputs"]

KEPT_IN_PLACE = 0.5  # of the tokens, whose place is their own number, as in an even batch


def inputs(shape: Shape, device: str) -> Tensors:
    """Whole numbers under 128, times powers of two. Every sum is exact, so there is one right rounding and code."""
    rows, tokens, heads, dtype = shape["rows"], shape["tokens"], shape["heads"], DTYPES[shape["dtype"]]
    x, w_uv = (
        torch.randint(-127, 128, (*sizes, MLA.latent), device=device)
        for sizes in ((rows, heads), (heads, shape["value"]))
    )
    places = [
        token
        if token < rows and random.random() < KEPT_IN_PLACE
        else random.choice([-1, *random.choices(range(rows), k=3)])
        for token in range(tokens)
    ]
    return {
        "x": (x * 2.0 ** torch.randint(-9, -3, (rows, heads, 1), device=device)).to(dtype),
        "places": torch.tensor(places, dtype=torch.int32, device=device),
        "w_uv": (w_uv * 2.0**-10).to(dtype),
        "quantizes": shape["out_dtype"] == "fp8",
        "ue8m0": random.random() < 0.5,
    }


def outputs(shape: Shape, device: str) -> Tensors:
    tokens, heads, value = shape["tokens"], shape["heads"], shape["value"]
    found = {"out": torch.empty(tokens, heads, value, dtype=DTYPES[shape["out_dtype"]], device=device)}
    scales = torch.empty(tokens, heads * value // GROUP, dtype=torch.float32, device=device)
    return {**found, "scales": scales} if shape["out_dtype"] == "fp8" else found


def expected(inputs: Tensors) -> dict[str, Expected]:
    x, places = inputs["x"], inputs["places"]
    rows = x[places].masked_fill((places < 0)[:, None, None], 0)
    out = torch.einsum("thc,hvc->thv", rows.double(), inputs["w_uv"].double()).float().to(x.dtype)
    found = {"out": out}
    if inputs["quantizes"]:
        codes, found["scales"] = quantized(out.flatten(1), inputs["ue8m0"])
        found["out"] = codes.view(out.shape)
    return {name: Expected(value.float(), x.new_zeros(())) for name, value in found.items()}
