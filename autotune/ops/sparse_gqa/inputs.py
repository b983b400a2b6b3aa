"""Caches and lists of positions: ONNX Runtime's published set-up to time, and awkward ones for the gate."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime.ops.sparse_gqa import OP, picks
from ...runtime.reference.gqa import occurrences, seen_by, visible
from ...runtime.signature import Shape
from ...runtime.tensors import DTYPES
from ..mla_decode.inputs import SPREADS
from ..problem import Tensors

QUERY_SIGMA, CODE_SIGMA = 1.4, 40.0
SCALE_RANGES = {"k_scale": (0.002, 0.07), "v_scale": (0.002, 0.03)}

LARGE = 8.0  # times a usual query
NEVER_LISTED = 16  # the gate's lists avoid one position in this many
CALM_RUN = 64  # tokens. In every third such run, all rows are of the plain kind


class Kind(NamedTuple):
    """Of a row in the gate. A plain one has modest queries, and distinct positions that cover most of a short span."""

    listing: str = "distinct"
    large: bool = False


KINDS = (
    Kind("holes"), Kind(), Kind("repeats"), Kind(large=True), Kind(), Kind("scattered"), Kind("empty"),
    Kind(), Kind("own"), Kind("one_repeat"), Kind("holes"), Kind("repeats", large=True), Kind(),
)  # fmt: skip


def _caches(shape: Shape, capacity: int, device: str) -> dict[str, Tensor]:
    """K and V lie end to end. A 16-bit cache holds what the codes and the scales would stand for."""
    sizes = shape["kv_heads"], shape["head_dim"]
    scales = {name: torch.empty(sizes, device=device).uniform_(*ends) for name, ends in SCALE_RANGES.items()}
    both = torch.empty(2, shape["batch"], sizes[0], capacity, sizes[1], dtype=DTYPES[shape["dtype"]], device=device)
    both.normal_(0, CODE_SIGMA)
    if shape["kv_dtype"] == "int8":
        both = both.round_().clamp_(-128, 127).to(torch.int8)
        return {"k_cache": both[0], "v_cache": both[1], **scales}
    both *= torch.stack(list(scales.values()))[:, None, :, None]
    return {"k_cache": both[0], "v_cache": both[1]}


def _queries(shape: Shape, device: str) -> Tensor:
    return torch.randn([shape[name] for name in ("batch", "q_len", "heads", "head_dim")], device=device)


def _drawn(allowed: Tensor, count: int) -> Tensor:
    """For each row of a mask, `count` of its positions in a random order. Where it has too few, -1 follows."""
    draws, positions = torch.rand(allowed.shape, device=allowed.device).where(allowed, -1).topk(count)
    return positions.where(draws >= 0, -1)


def timing_inputs(shape: Shape, device: str, turn: int) -> Tensors:
    """The tokens end the context, and each lists distinct positions up to its own."""
    context, count = OP.dense_call(**shape).capacity, picks(shape["k"])
    seq_lens = torch.full((shape["batch"],), context, dtype=torch.int32, device=device)
    positions = _drawn(torch.arange(context, device=device) < seen_by(seq_lens, shape["q_len"]), count)
    return {
        "q": _queries(shape, device).mul_(QUERY_SIGMA).to(DTYPES[shape["dtype"]]),
        **_caches(shape, context, device),
        "indices": torch.nn.functional.pad(positions, (0, shape["k"] - count), value=-1).int(),
        "seq_lens": seq_lens,
        "softmax_scale": shape["head_dim"] ** -0.5,
    }


def inputs(shape: Shape, device: str) -> Tensors:
    """Rows take turns at KINDS, and V is laid out by token. Every other 16-bit cache has NaN in all of its unlisted
    slots, and the rest have it only past the length.
    """
    batch, q_len, span = shape["batch"], shape["q_len"], shape["k"] * 3 // 2
    capacity = max(q_len, span) + 11
    lengths = [capacity - 3, capacity, q_len - 1, capacity // 2, capacity - 1, 0, capacity - 70, -(2**31), 65]
    seq_lens = torch.tensor(lengths, dtype=torch.int32, device=device).clamp(max=capacity).repeat(batch)[:batch]
    token, sequence = torch.arange(q_len, device=device), torch.arange(batch, device=device)[:, None]
    kinds = ((sequence * q_len + token) % len(KINDS)).where(token // CALM_RUN % 3 != 1, KINDS.index(Kind()))
    seen, caches = seen_by(seq_lens, q_len), _caches(shape, capacity, device)
    indices = _lists(kinds, seen, shape["k"], span, capacity)
    if shape["kv_dtype"] != "int8":
        unlisted = occurrences(visible(indices, seq_lens, capacity).flatten(1), capacity) == 0
        beyond = torch.arange(capacity, device=device) >= seen[:, -1]
        odd = (sequence + torch.arange(shape["kv_heads"], device=device)) % 2 == 1
        for cache in caches.values():
            cache.masked_fill_(unlisted[:, None].where(odd[..., None], beyond[:, None])[..., None], torch.nan)
    softmax_scale = 0.9 * shape["head_dim"] ** -0.5
    return {
        "q": _spread_queries(shape, kinds, caches.get("k_scale"), softmax_scale),
        **caches,
        "v_cache": caches["v_cache"].transpose(1, 2).contiguous().transpose(1, 2),
        "indices": indices,
        "seq_lens": seq_lens,
        "softmax_scale": softmax_scale,
    }


def _lists(kinds: Tensor, seen: Tensor, k: int, span: int, capacity: int) -> Tensor:
    """Padding is of every sort, the position after the token's own included."""
    place, position = (torch.arange(size, device=seen.device) for size in (k, span))
    draw = torch.rand(*kinds.shape, k, device=seen.device)
    distinct = _drawn((position < seen) & (position % NEVER_LISTED != NEVER_LISTED - 1), k)
    scattered = (draw * capacity).long() & -2
    listings = {
        "distinct": distinct,
        "holes": distinct.roll(k // 8, -1).where((place >= k // 8) & ((place <= k // 2) | (draw > 0.1)), -1),
        "repeats": (draw * seen.clamp(max=span)).long() & -2,
        "one_repeat": distinct.where(place < k - 1, distinct[..., :1]),
        "scattered": scattered.where(place <= draw[..., :1] * k, -1),
        "own": (seen - 1).where(place == k - 1, -1),
    }
    indices = torch.full_like(distinct, -1)
    for number, kind in enumerate(KINDS):
        if kind.listing != "empty":
            indices = listings[kind.listing].where(kinds[..., None] == number, indices)
    sort = torch.randint_like(indices, 6)
    junk = indices.new_tensor([-1, -1, -(2**31), capacity, 2**31 - 1, 0])[sort].where(sort < 5, seen)
    return indices.where(indices >= 0, junk).int()


def _spread_queries(shape: Shape, kinds: Tensor, k_scale: Tensor | None, softmax_scale: float) -> Tensor:
    """Each head's scores have one of SPREADS as their deviation, or LARGE times that.

    On an int8 cache all of SPREADS are modest enough for bf16 to round q * k_scale. For fp16 a plain row is scaled
    down until they are too.
    """
    q = _queries(shape, str(kinds.device))
    key_sizes: Tensor | float = SCALE_RANGES["k_scale"][1] / 3**0.5
    if k_scale is not None:
        key_sizes = k_scale.repeat_interleave(shape["heads"] // shape["kv_heads"], 0)
    deviations = softmax_scale * CODE_SIGMA * torch.linalg.vector_norm(q * key_sizes, dim=-1)
    modest = 1 / LARGE if (shape["dtype"], shape["kv_dtype"]) == ("fp16", "int8") else 1.0
    factors = [LARGE if kind.large else modest if kind.listing == "distinct" else 1.0 for kind in KINDS]
    spreads = q.new_tensor(SPREADS)[torch.randint(len(SPREADS), q.shape[:3], device=q.device)]
    return q.mul_((spreads * q.new_tensor(factors)[kinds][..., None] / deviations)[..., None]).to(
        DTYPES[shape["dtype"]]
    )
