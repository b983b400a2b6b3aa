"""What the gate asks of layer_gen_pre, and of that part of layer_queries. It is only ever timed inside the layer."""

import functools
import random
from collections.abc import Callable
from types import SimpleNamespace

import torch
from torch import Tensor

from ...runtime.formats import MLA
from ...runtime.layer.schedule import Schedule
from ...runtime.layer.weights import fixed_point
from ...runtime.reference.layer import prepare, turned
from ...runtime.signature import Shape
from ...runtime.tensors import DTYPES
from ..attention_answer import ROUNDINGS_OF_THE_TERMS
from ..mla_decode.inputs import KV_SCALE
from ..mla_decode.problem import as_served
from ..packed_tokens import uneven_offsets
from ..problem import Expected, Tensors
from ..qkv_a_gemm.problem import SUMMING_NOISE

__all__ = ["as_served", "expected", "inputs", "outputs"]

PAGE_SIZE, KV_LEN = 48, 100_000
ANGLE_NOISE = 2**-16  # of a rotary channel of a key, which is under 8


def _pages_each(q_len: int) -> int:
    """A sequence's table goes round these, which is enough for its new tokens to have slots of their own."""
    return q_len // PAGE_SIZE + 3


def parameters(shape: Shape, device: str) -> Tensors:
    """Those of W_UK, the key's norm, RoPE and the cache."""
    heads, nope, dtype = shape["heads"], shape["nope"], DTYPES[shape["dtype"]]
    on_device = torch.tensor([KV_SCALE], device=device)
    return {
        "w_uk": torch.randn(heads, nope, MLA.latent, device=device).mul_(nope**-0.5).to(dtype),
        "kv_norm": torch.rand(MLA.latent, device=device).add_(0.5),
        "frequencies": fixed_point([1e4 ** (-channel / MLA.rope) for channel in range(0, MLA.rope, 2)]).to(device),
        "kv_scale": random.choice([KV_SCALE, on_device]) if shape["kv_dtype"] == "fp8" else None,
        **dict(eps=1e-6, rope_factor=1.25, interleaved=random.random() < 0.5),
    }


def inputs(shape: Shape, device: str) -> Tensors:
    tokens, batch, q_len, heads, nope = (shape[name] for name in ("tokens", "batch", "q_len", "heads", "nope"))
    dtype, normal = DTYPES[shape["dtype"]], functools.partial(torch.randn, device=device)
    lengths = [random.choice([0, 1, 49, KV_LEN, *[random.randint(1, KV_LEN)] * 4]) for _ in range(batch)]
    pages, each = torch.randperm(batch, dtype=torch.int32, device=device), _pages_each(q_len)
    return {
        "x": normal(tokens, heads, nope + MLA.rope).to(dtype),
        "key": normal(tokens, MLA.width).to(dtype),
        **parameters(shape, device),
        "block_table": (pages[:, None] * each + torch.arange(KV_LEN // PAGE_SIZE + 1, device=device) % each).int(),
        "cu_seqlens": uneven_offsets(batch, q_len, tokens, device),
        "seq_lens": torch.tensor(lengths, dtype=torch.int32, device=device),
        **dict(kv_len=KV_LEN, q_len=q_len, is_settled=random.random() < 0.5),
    }


def outputs(shape: Shape, device: str) -> Tensors:
    """An e4m3 cache is compared as bytes."""
    batch, q_len, dtype = shape["batch"], shape["q_len"], DTYPES[shape["dtype"]]
    empty, cached = functools.partial(torch.empty, device=device), torch.uint8 if shape["kv_dtype"] == "fp8" else dtype
    return {
        "q": empty(batch, q_len, shape["heads"], MLA.width, dtype=dtype),
        "kv_cache": empty(batch * _pages_each(q_len), PAGE_SIZE, MLA.width, dtype=cached),
        "lengths": empty(batch, dtype=torch.int32),
        "places": empty(shape["tokens"], dtype=torch.int32),
    }


def expected(inputs: Tensors) -> dict[str, Expected]:
    return answers({**inputs, "q_norm": None}, lambda _, x: x.float())


def moved(values: Tensors, device: torch.device | str) -> Tensors:
    return {name: value.to(device) if isinstance(value, Tensor) else value for name, value in values.items()}


def prepared(given: Tensors, qkv: Tensor, cache: Tensor) -> SimpleNamespace:
    """Runs layer_prepare's reference, on the CPU. It writes to `qkv` and `cache`."""
    batch, q_len = len(given["seq_lens"]), given["q_len"]
    plan = SimpleNamespace(**{**given, **Schedule(given["kv_len"], q_len)._asdict(), "kv_scale": None})
    plan.qkv, plan.kv_cache, plan.page_size = qkv, cache, cache.shape[1]
    plan.kv_factor, plan.turns = float(given["kv_scale"] or 1), torch.empty(len(qkv), MLA.rope)
    sizes = batch * q_len, batch, len(qkv)
    plan.sources, plan.lengths, plan.places = (torch.empty(size, dtype=torch.int32) for size in sizes)
    prepare(plan)
    return plan


def answers(inputs: Tensors, heads_of: Callable[[Tensors, Tensor], Tensor]) -> dict[str, Expected]:
    """layer_prepare's reference gives the plan, the keys and the normed x, which `heads_of` takes to float32 heads."""
    given = moved(inputs, "cpu")
    x, batch, q_len, scale = given["x"], len(given["seq_lens"]), given["q_len"], given["kv_scale"]
    unwritten, dtype = (torch.nan, x.dtype) if scale is None else (0xFF, torch.uint8)
    cache = torch.full((batch * _pages_each(q_len), PAGE_SIZE, MLA.width), unwritten, dtype=dtype)
    plan = prepared(given, torch.cat([x.flatten(1), given["key"]], 1), cache)
    found = {
        "q": absorbed(heads_of(given, plan.qkv[:, : -MLA.width].view(x.shape)), x.dtype, plan),
        "kv_cache": _keys(cache),
        **{name: Expected(getattr(plan, name).float(), torch.zeros(())) for name in ("lengths", "places")},
    }
    device = inputs["x"].device
    return {name: Expected(*(part.to(device) for part in one if part is not None)) for name, one in found.items()}


def _keys(cache: Tensor) -> Expected:
    """A key may round the other way, which moves it to the next value of its dtype."""
    values = cache.float()
    if cache.dtype == torch.uint8:
        return Expected(values.where(cache != 0xFF, 0), torch.ones(()), cache == 0xFF)
    values, unwritten = values.nan_to_num(0), values.isnan()
    return Expected(values, values.abs() * torch.finfo(cache.dtype).eps + ANGLE_NOISE, unwritten)


def absorbed(heads: Tensor, dtype: torch.dtype, plan: SimpleNamespace) -> Expected:
    """A kernel rounds the head once before RoPE and W_UK, and once after them."""
    w_uk, rounding, turns = plan.w_uk.float(), torch.finfo(dtype).eps / 2, plan.turns[:, None]
    q_nope, q_rope = heads.split([w_uk.shape[1], MLA.rope], 2)
    value = torch.cat([torch.einsum("thp,hpc->thc", q_nope, w_uk), turned(q_rope, turns, plan.interleaved)], 2)
    terms = ROUNDINGS_OF_THE_TERMS * torch.einsum("thp,hpc->thc", q_nope.square(), w_uk.square()).sqrt_()
    partners = (
        q_rope.unflatten(-1, (-1, 2)).flip(-1).flatten(-2) if plan.interleaved else q_rope.roll(MLA.rope // 2, -1)
    )
    pairs = plan.rope_factor * q_rope.hypot(partners)
    noise = SUMMING_NOISE * value.square().mean((1, 2), keepdim=True).sqrt()
    tolerance = (torch.cat([terms, pairs], 2) + value.abs()) * rounding + noise
    sources = plan.sources.view(-1, plan.q_len)
    is_empty = (sources < 0)[..., None, None]
    value, tolerance = (part[sources].masked_fill(is_empty, 0) for part in (value, tolerance))
    return Expected(value, tolerance, is_empty[:, -1:])
