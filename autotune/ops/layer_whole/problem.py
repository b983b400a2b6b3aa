"""What the gate asks of layer_whole. It is only ever timed inside the layer."""

import functools
import random
from types import SimpleNamespace

import torch
from torch import Tensor

from ...runtime.formats import MLA
from ...runtime.ops.layer_queries import CACHING
from ...runtime.reference.codes import dequantized
from ...runtime.reference.layer import turned
from ...runtime.reference.products import rounded_activations
from ...runtime.signature import Shape
from ...runtime.tensors import DTYPES
from ..attention_answer import ROUNDINGS_OF_THE_TERMS
from ..layer_gen_pre.problem import ANGLE_NOISE, moved, parameters, prepared
from ..layer_queries.problem import projection, q_b_rows
from ..mla_decode import problem as decode
from ..mla_decode.inputs import KV_SCALE, shuffled_pages
from ..mla_decode.problem import as_served
from ..packed_tokens import uneven_offsets
from ..problem import Expected, Tensors

__all__ = ["as_served", "expected", "inputs", "outputs"]

PAGE_SIZES = (1, 48, 64)
# With few keys, any one of them shows in the output. With many, a block has several steps.
SHORT_LENGTHS, MOST_KEYS = (1, 2, 5, 16, 17, 32, 33, 65, 130), 20_000
SCORE_SPREAD = 1.5
ROUNDINGS = 2  # of each channel that reaches o_proj, from all the stages before it together
CODE_STEP = 2**-3  # from an e4m3 value to the next, at most


def inputs(shape: Shape, device: str) -> Tensors:
    """The new tokens' slots hold NaN, like those that are not used."""
    tokens, batch, q_len, heads = (shape[name] for name in ("tokens", "batch", "q_len", "heads"))
    dtype, normal = DTYPES[shape["dtype"]], functools.partial(torch.randn, device=device)
    k, rank, page_size = shape["k"], shape["n"] - MLA.width, random.choice(PAGE_SIZES)
    drawn = (random.choice([random.choice(SHORT_LENGTHS), random.randint(1, MOST_KEYS // batch)]) for _ in range(batch))
    lengths = torch.tensor([min(length, shape["kv_len"]) for length in drawn], device=device)
    offsets = uneven_offsets(batch, q_len, tokens, device)
    table, left = shuffled_pages(lengths, page_size, shape["kv_len"])
    new = torch.zeros(len(left), dtype=torch.int32, device=device)
    for pages, length, count in zip(table, lengths.tolist(), offsets.diff().tolist(), strict=True):
        new[pages[: -(-length // page_size)]] = count
    keys = normal(*left.shape, MLA.width).masked_fill_((left <= new[:, None])[..., None], torch.nan)
    return {
        "x": normal(tokens, k).to(dtype),
        **projection("qkv_a", shape["n"], k, shape, device),
        **projection("q_b", q_b_rows(shape), rank or k, shape, device),
        **projection("o", k, heads * shape["value"], shape, device),
        **parameters(shape, device),
        "q_norm": torch.rand(rank, device=device).add_(0.5) if rank else None,
        "w_uv": normal(heads, shape["value"], MLA.latent).mul_(MLA.latent**-0.5).to(dtype),
        "kv_cache": keys.div_(KV_SCALE).to(DTYPES["fp8"]) if shape["kv_dtype"] == "fp8" else keys.to(dtype),
        **dict(block_table=table, cu_seqlens=offsets, seq_lens=lengths.int(), kv_len=shape["kv_len"], q_len=q_len),
        **dict(softmax_scale=SCORE_SPREAD * MLA.width**-0.5, ue8m0=random.random() < 0.5),
    }


def outputs(shape: Shape, device: str) -> Tensors:
    return {"out": torch.empty(shape["tokens"], shape["k"], dtype=DTYPES[shape["dtype"]], device=device)}


def expected(inputs: Tensors) -> dict[str, Expected]:
    """It rounds where the separate steps do. A kernel's own errors are independent in each channel that reaches o_proj.

    There they also tip some codes over, each with the chance of the error over a code's step.
    """
    x, w_uk, ue8m0 = inputs["x"], inputs["w_uk"], inputs["ue8m0"]
    heads, nope, _ = w_uk.shape

    def operands(name: str, rows: Tensor) -> tuple[Tensor, Tensor]:
        if (scale := inputs[f"{name}_scale"]) is None:
            return rows.float(), inputs[name].float().T
        return rounded_activations(rows, None, ue8m0).float(), dequantized(inputs[name], scale).T

    plan = _prepared(inputs, torch.matmul(*operands("qkv_a", x)).to(x.dtype))
    q_a = x if inputs["q_norm"] is None else plan.qkv[:, : -MLA.width]
    q = torch.matmul(*operands("q_b", q_a))[:, -heads * (nope + MLA.rope) :].to(x.dtype).view(len(x), heads, -1)
    latent = torch.einsum("thp,hpc->thc", q[..., :nope].float(), w_uk.float()).to(x.dtype)
    q = torch.cat([latent, turned(q[..., nope:], plan.turns[:, None], inputs["interleaved"])], 2)
    even = {"q": q[plan.sources.view(-1, inputs["q_len"])], "kv_cache": plan.kv_cache, "seq_lens": plan.lengths}
    attended = decode.expected({**inputs, **even, "kv_scale": plan.kv_factor})["out"].value.flatten(0, 1)[plan.places]
    attended = attended.masked_fill_((plan.places < 0)[:, None, None], 0).to(x.dtype)
    values = torch.einsum("thc,hvc->thv", attended.float(), inputs["w_uv"].float()).to(x.dtype)
    rows, matrix = operands("o", values.flatten(1))

    is_e4m3, is_narrow = inputs["o_scale"] is not None, inputs["kv_scale"] is not None
    noise = ROUNDINGS * torch.finfo(torch.bfloat16 if is_e4m3 or is_narrow else x.dtype).eps / 2
    terms = (rows.square() @ matrix.square()).mul_(noise * (noise + is_e4m3 * CODE_STEP / 2)).sqrt_()
    out = Expected(rows @ matrix, ROUNDINGS_OF_THE_TERMS * terms)
    return {"out": out, "kv_cache": _keys(inputs["kv_cache"], plan.kv_cache)}


def _prepared(inputs: Tensors, qkv: Tensor) -> SimpleNamespace:
    """What layer_prepare's reference makes of QKV-A's output, on a copy of the cache."""
    given = moved({name: inputs[name] for name in (*CACHING.keys() - {"w_uk"}, "q_norm")}, "cpu")
    plan = prepared(given, qkv.cpu(), given["kv_cache"].clone())
    return SimpleNamespace(**moved(vars(plan), qkv.device))


def _keys(before: Tensor, after: Tensor) -> Expected:
    """A new key may round the other way twice, and RoPE mixes the first time into a channel's partner."""
    values = after.float()
    step = CODE_STEP if after.itemsize == 1 else torch.finfo(after.dtype).eps
    tolerance = 2 * step * values.abs() + (torch.finfo(after.dtype).tiny * step + ANGLE_NOISE)
    rotary = values[..., MLA.latent :].abs().amax(-1, keepdim=True)
    tolerance[..., MLA.latent :] += 2 * rotary * min(step, torch.finfo(torch.bfloat16).eps)
    return Expected(values, tolerance.where(before.float().isnan() & ~values.isnan(), 0))
