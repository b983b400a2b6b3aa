"""The answer of sparse_gqa, and the bytes that any kernel must read."""

import torch
from torch import Tensor

from ...runtime.reference.gqa import occurrences, pieces, visible
from ...runtime.signature import Shape
from ...runtime.tensors import DTYPES
from ..attention_answer import answer
from ..problem import Expected, Function, Tensors
from .inputs import inputs as inputs
from .inputs import timing_inputs as timing_inputs

# On an int8 cache, a kernel may round q * k_scale to 11 bits where 128 * softmax_scale * |q * k_scale| is at most this.
ROUNDABLE = {torch.bfloat16: 16.0, torch.float16: 2.0}
NORM_NOISE = 2**-16  # a kernel's own sum for that norm may fall on the other side of the limit


def outputs(shape: Shape, device: str) -> Tensors:
    lse = torch.empty(shape["batch"], shape["q_len"], shape["heads"], device=device)
    return {"out": lse.new_empty((*lse.shape, shape["head_dim"]), dtype=DTYPES[shape["dtype"]]), "lse": lse}


def roundable_heads(q: Tensor, k_scale: Tensor, softmax_scale: float) -> Tensor:
    """[batch, q_len, heads]."""
    norms: Tensor = torch.linalg.vector_norm(q * k_scale.repeat_interleave(q.shape[2] // len(k_scale), 0), dim=-1)
    return 128 * softmax_scale * norms <= ROUNDABLE[q.dtype] * (1 + NORM_NOISE)


def expected(inputs: Tensors) -> dict[str, Expected]:
    given = {name: value for name, value in inputs.items() if name not in ("out", "lse")}
    q, k_scale = given["q"], given.get("k_scale")
    rounded = None if k_scale is None else roundable_heads(q, k_scale, given["softmax_scale"])
    return answer(q, pieces(**given), q.shape[3], rounded)


def streamed(shape: Shape, inputs: Tensors) -> Tensor:
    """As many bytes as K and V have at the distinct listed positions, where the storage of K has that many."""
    k_cache: Tensor = inputs["k_cache"]
    _, kv_heads, capacity, head_dim = k_cache.shape
    listed = occurrences(visible(inputs["indices"], inputs.get("seq_lens"), capacity).flatten(1), capacity)
    room = k_cache.untyped_storage().nbytes() // k_cache.itemsize - int(k_cache.storage_offset())
    return k_cache.as_strided([min(2 * kv_heads * head_dim * int(listed.count_nonzero()), room)], [1])


def as_served(function: Function) -> Function:
    return function
