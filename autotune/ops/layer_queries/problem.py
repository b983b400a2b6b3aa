"""What the gate asks of layer_queries. It is only ever timed inside the layer."""

import random

import torch
from torch import Tensor

from ...runtime.formats import GROUP, MLA
from ...runtime.ops.layer_queries import ABSORBING
from ...runtime.reference.codes import dequantized
from ...runtime.reference.products import rounded_activations
from ...runtime.signature import Shape
from ...runtime.tensors import DTYPES
from ..fp8_block_gemm import problem as fp8_product
from ..layer_gen_pre import problem as gen_pre
from ..layer_gen_pre.problem import as_served, outputs
from ..problem import Expected, Tensors

__all__ = ["as_served", "expected", "inputs", "outputs"]


def projection(name: str, rows: int, columns: int, shape: Shape, device: str) -> Tensors:
    """A weight in the format of the shape's, and its scales."""
    if shape["weights"] != "fp8":
        weight = torch.randn(rows, columns, device=device).mul_(columns**-0.5)
        return {name: weight.to(DTYPES[shape["dtype"]]), f"{name}_scale": None}
    sizes = {"m": 1, "n": rows, "k": columns, "dtype": shape["dtype"], "x_dtype": shape["dtype"]}
    made = fp8_product.inputs(sizes, device)
    return {name: made["weight"], f"{name}_scale": made["weight_scale"]}


def q_b_rows(shape: Shape) -> int:
    """An e4m3 shard may start inside a block of scales, and then holds that whole block."""
    before = random.choice([0, GROUP // 2]) if shape["weights"] == "fp8" else 0
    return int(before + shape["heads"] * (shape["nope"] + MLA.rope))


def inputs(shape: Shape, device: str) -> Tensors:
    """Each row's RMS and each of q_norm is a power of two. So no normed value lies near a tie of the next rounding."""
    tokens, k, dtype = shape["tokens"], shape["k"], DTYPES[shape["dtype"]]

    def powers_of_two(*sizes: int) -> Tensor:
        return 2.0 ** torch.randint(-1, 2, sizes, device=device)

    x = torch.randn(tokens, k, device=device)
    x *= x.square().mean(1, keepdim=True).rsqrt() * powers_of_two(tokens, 1)
    product = projection("weight", q_b_rows(shape), k, shape, device)
    own = {"x": x.to(dtype), "q_norm": powers_of_two(k) if random.random() < 0.75 else None}
    shared = {name: value for name, value in gen_pre.inputs(shape, device).items() if name in ABSORBING}
    return {**shared, **product, **own, "ue8m0": random.random() < 0.5}


def expected(inputs: Tensors) -> dict[str, Expected]:
    return gen_pre.answers(inputs, _heads)


def _heads(given: Tensors, normed: Tensor) -> Tensor:
    weight, scale, (heads, nope, _) = given["weight"], given["weight_scale"], given["w_uk"].shape
    if scale is not None:
        normed, weight = rounded_activations(normed, None, given["ue8m0"]), dequantized(weight, scale)
    product: Tensor = normed.float() @ weight.float()[-heads * (nope + MLA.rope) :].T
    return product.view(len(normed), heads, -1)
