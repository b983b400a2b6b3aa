"""What the gate and the timer ask of MLA decode."""

import torch
from torch import Tensor

from ...runtime.formats import MLA
from ...runtime.reference.decode import pieces
from ...runtime.signature import Shape
from ...runtime.tensors import DTYPES
from ..attention_answer import answer
from ..problem import Expected, Function, Tensors
from .inputs import inputs, timing_inputs
from .lengths import TURNS, mean_keys

__all__ = ["TURNS", "as_served", "expected", "inputs", "outputs", "streamed", "timing_inputs"]


def outputs(shape: Shape, device: str) -> Tensors:
    rows = shape["batch"], shape["q_len"], shape["heads"]
    out = torch.empty(*rows, MLA.latent, dtype=DTYPES[shape["dtype"]], device=device)
    return {"out": out, "lse": torch.empty(rows, device=device)}


def expected(inputs: Tensors) -> dict[str, Expected]:
    q, kv_cache, table = inputs["q"], inputs["kv_cache"], inputs["block_table"]
    lengths = inputs["seq_lens"].clamp(min=0)
    scales = inputs["softmax_scale"], float(inputs.get("kv_scale", 1))
    return answer(q, pieces(q, kv_cache, table, lengths, *scales, inputs.get("causal", True)))


def streamed(shape: Shape, inputs: Tensors) -> Tensor:
    """As many keys as the mean timed call reads, whichever turn these inputs are."""
    keys: Tensor = inputs["kv_cache"].flatten(0, 1)
    return keys[: mean_keys(shape)]


def as_served(function: Function) -> Function:
    return function
