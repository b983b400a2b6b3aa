"""What the gate asks of layer_queries. It is only ever timed inside the layer."""

import functools
import random
from types import SimpleNamespace

import torch
from torch import Tensor

from ...runtime.formats import GROUP, MLA
from ...runtime.layer.schedule import Schedule
from ...runtime.layer.weights import fixed_point
from ...runtime.reference.codes import dequantized
from ...runtime.reference.layer import prepare, turned
from ...runtime.reference.products import rounded_activations
from ...runtime.signature import Shape
from ...runtime.tensors import DTYPES
from ..attention_answer import ROUNDINGS_OF_THE_TERMS
from ..fp8_block_gemm import problem as fp8_product
from ..mla_decode.inputs import KV_SCALE
from ..mla_decode.problem import as_served
from ..packed_tokens import one_or_none
from ..problem import Expected, Tensors
from ..qkv_a_gemm.problem import SUMMING_NOISE

__all__ = ["as_served", "expected", "inputs", "outputs"]

PAGE_SIZE, KV_LEN = 48, 100_000
ANGLE_NOISE = 2**-16  # of a rotary channel of a key, which is under 8


def inputs(shape: Shape, device: str) -> Tensors:
    """Each row's RMS and each of q_norm is a power of two. So no normed value lies near a tie of the next rounding."""
    tokens, batch, heads, k, nope = (shape[name] for name in ("tokens", "batch", "heads", "k", "nope"))
    dtype, normal = DTYPES[shape["dtype"]], functools.partial(torch.randn, device=device)

    def powers_of_two(*sizes: int) -> Tensor:
        return 2.0 ** torch.randint(-1, 2, sizes, device=device)

    x, rows = normal(tokens, k), heads * (nope + MLA.rope)
    x *= x.square().mean(1, keepdim=True).rsqrt() * powers_of_two(tokens, 1)
    product: Tensors = {"weight": normal(rows, k).mul_(k**-0.5).to(dtype), "weight_scale": None}
    if shape["weights"] == "fp8":
        sizes = {"m": 1, "n": rows + random.choice([0, GROUP // 2]), "k": k}
        product = fp8_product.inputs({**sizes, "dtype": shape["dtype"], "x_dtype": shape["dtype"]}, device)
    lengths = [random.choice([0, 1, 49, KV_LEN, *[random.randint(1, KV_LEN)] * 4]) for _ in range(batch)]
    pages = torch.randperm(batch, dtype=torch.int32, device=device)
    return {
        **product,
        "x": x.to(dtype),
        "key": normal(tokens, MLA.width).to(dtype),
        "w_uk": normal(heads, nope, MLA.latent).mul_(nope**-0.5).to(dtype),
        "q_norm": powers_of_two(k) if random.random() < 0.75 else None,
        "kv_norm": torch.rand(MLA.latent, device=device).add_(0.5),
        "frequencies": fixed_point([1e4 ** (-channel / MLA.rope) for channel in range(0, MLA.rope, 2)]).to(device),
        "block_table": (pages[:, None] * 3 + torch.arange(KV_LEN // PAGE_SIZE + 1, device=device) % 3).int(),
        "cu_seqlens": one_or_none(batch, tokens, device),
        "seq_lens": torch.tensor(lengths, dtype=torch.int32, device=device),
        "kv_scale": random.choice([KV_SCALE, x.new_tensor([KV_SCALE])]) if shape["kv_dtype"] == "fp8" else None,
        **dict(kv_len=KV_LEN, eps=1e-6, rope_factor=1.25),
        **{flag: random.random() < 0.5 for flag in ("interleaved", "ue8m0")},
    }


def outputs(shape: Shape, device: str) -> Tensors:
    """An e4m3 cache is compared as bytes."""
    batch, dtype, empty = shape["batch"], DTYPES[shape["dtype"]], functools.partial(torch.empty, device=device)
    return {
        "q": empty(batch, 1, shape["heads"], MLA.width, dtype=dtype),
        "kv_cache": empty(3 * batch, PAGE_SIZE, MLA.width, dtype=torch.uint8 if shape["kv_dtype"] == "fp8" else dtype),
        "lengths": empty(batch, dtype=torch.int32),
        "places": empty(shape["tokens"], dtype=torch.int32),
    }


def expected(inputs: Tensors) -> dict[str, Expected]:
    """layer_prepare's reference gives the plan, the keys and the normed tokens."""
    given: Tensors = {name: value.cpu() if isinstance(value, Tensor) else value for name, value in inputs.items()}
    x, batch, scale = given["x"], len(given["seq_lens"]), given["kv_scale"]
    unwritten, dtype = (torch.nan, x.dtype) if scale is None else (0xFF, torch.uint8)
    cache = torch.full((3 * batch, PAGE_SIZE, MLA.width), unwritten, dtype=dtype)
    plan = SimpleNamespace(**{**given, **Schedule(given["kv_len"], 1)._asdict(), "kv_scale": None})
    plan.qkv, plan.kv_cache, plan.page_size = torch.cat([x, given["key"]], 1), cache, PAGE_SIZE
    plan.kv_factor, plan.turns = float(scale or 1), torch.empty(len(x), MLA.rope)
    plan.sources, plan.lengths, plan.places = (torch.empty(size, dtype=torch.int32) for size in (batch, batch, len(x)))
    prepare(plan)
    answers = {
        "q": _queries(given, plan.qkv[:, : -MLA.width], plan),
        "kv_cache": _keys(cache),
        **{name: Expected(getattr(plan, name).float(), torch.zeros(())) for name in ("lengths", "places")},
    }
    device = inputs["x"].device
    return {name: Expected(*(part.to(device) for part in one if part is not None)) for name, one in answers.items()}


def _keys(cache: Tensor) -> Expected:
    """A key may round the other way, which moves it to the next value of its dtype."""
    values = cache.float()
    if cache.dtype == torch.uint8:
        return Expected(values.where(cache != 0xFF, 0), torch.ones(()), cache == 0xFF)
    values, unwritten = values.nan_to_num(0), values.isnan()
    return Expected(values, values.abs() * torch.finfo(cache.dtype).eps + ANGLE_NOISE, unwritten)


def _queries(given: Tensors, x: Tensor, plan: SimpleNamespace) -> Expected:
    """A kernel rounds the head once before RoPE and W_UK, and once after them."""
    weight, scale, w_uk = given["weight"], given["weight_scale"], given["w_uk"].float()
    (heads, nope, _), rounding, turns = w_uk.shape, torch.finfo(x.dtype).eps / 2, plan.turns[:, None]
    if scale is not None:
        x, weight = rounded_activations(x, None, plan.ue8m0), dequantized(weight, scale)
    q = (x.float() @ weight.float()[-heads * (nope + MLA.rope) :].T).view(len(x), heads, -1)
    q_nope, q_rope = q.split([nope, MLA.rope], 2)
    value = torch.cat([torch.einsum("thp,hpc->thc", q_nope, w_uk), turned(q_rope, turns, plan.interleaved)], 2)
    terms = ROUNDINGS_OF_THE_TERMS * torch.einsum("thp,hpc->thc", q_nope.square(), w_uk.square()).sqrt_()
    partners = (
        q_rope.unflatten(-1, (-1, 2)).flip(-1).flatten(-2) if plan.interleaved else q_rope.roll(MLA.rope // 2, -1)
    )
    pairs = plan.rope_factor * q_rope.hypot(partners)
    noise = SUMMING_NOISE * value.square().mean((1, 2), keepdim=True).sqrt()
    tolerance = (torch.cat([terms, pairs], 2) + value.abs()) * rounding + noise
    junk = (plan.sources < 0)[:, None, None, None]
    return Expected(value[plan.sources, None].masked_fill(junk, 0), tolerance[plan.sources, None], junk)
