"""The shapes of dense MLA decode."""

import itertools
from collections.abc import Mapping, Sequence

from ...runtime.formats import MLA, PAGE_SIZE
from ...runtime.ops.mla_decode import OP
from ...runtime.signature import Shape
from ...workloads.models import Deployment
from ..definition import Operation, Scope, up_to
from .lengths import UNBOUNDED, flops, key_us, mean_keys

HEADS = (16, 20, 64, 128)
BATCHES, QUICK_BATCHES = (1, 8, 32, 256), (1, 32, 256)
BOUNDS = (1024, 8192, UNBOUNDED)
MORE_TOKENS = (2, 4, 16, 64, 512)  # speculation and prefill chunks: one sequence, and one batch of them
MORE_TOKENS_BATCH, MORE_TOKENS_ROWS = 32, 32768
# With these numbers of query rows, a small call is too little work for tall tiles, and needs rows of its own.
SMALL_ROWS, SMALL_BATCHES, SMALL_BOUNDS = range(33, 513), (1, 4), (512, 1024, UNBOUNDED)
MAX_US, MAX_BYTES = 1500, 1.5e9  # of one timed call
OTHER_PAGE_SIZES = (1, 48)
RAGGED_BATCH = 12  # has room for every awkward length of the gate


def keys_for(deployment: Deployment) -> list[Shape]:
    if (deployment.model.kv_lora_rank, deployment.model.qk_rope_head_dim) != (MLA.latent, MLA.rope):
        return []
    names = "heads", *OP.keys
    return [{name: getattr(deployment, name) for name in names}]


def grid(fixed: Shape, scope: Scope) -> list[Shape]:
    """If no shape is affordable, the smallest with the top bound stays."""

    def values(name: str, usual: Sequence[int]) -> Sequence[int]:
        return [fixed[name]] if name in fixed else usual

    batches = values("batch", up_to(QUICK_BATCHES if scope.quick else BATCHES, scope.max_batch))
    bounds = values("kv_len", [UNBOUNDED] if scope.quick else up_to(BOUNDS, scope.max_len))
    all_heads, q_lens = values("heads", HEADS), values("q_len", sorted({1, scope.q_len}))
    sizes = list(itertools.product(all_heads, q_lens, batches, bounds))
    if "q_len" not in fixed:
        for heads, q_len in itertools.product(all_heads, MORE_TOKENS[-1:] if scope.quick else MORE_TOKENS):
            several = max(1, min(MORE_TOKENS_BATCH, MORE_TOKENS_ROWS // (heads * q_len)))
            sizes += [
                (heads, q_len, batch, bounds[-1]) for batch in values("batch", [1] if scope.quick else [1, several])
            ]
    if not scope.quick:
        small_batches = SMALL_BATCHES[:1] if scope.max_batch == 1 else SMALL_BATCHES
        small = [values("batch", small_batches), values("kv_len", up_to(SMALL_BOUNDS, scope.max_len))]
        kinds = dict.fromkeys(size[:2] for size in sizes if size[0] * size[1] in SMALL_ROWS)
        sizes += [(*kind, batch, bound) for kind, batch, bound in itertools.product(kinds, *small)]
    shapes: list[Shape] = [dict(zip(OP.sizes, size, strict=True)) for size in sizes]
    return [shape for shape in shapes if _is_affordable(shape)] or [shapes[len(bounds) - 1]]


def _is_affordable(shape: Shape) -> bool:
    return mean_keys(shape) * key_us(shape) <= MAX_US and traffic({**shape, "kv_dtype": "bf16"}) <= MAX_BYTES


def traffic(shape: Shape) -> int:
    rows = shape["batch"] * shape["q_len"] * shape["heads"]
    return int(OP.facts["kv_bytes"](shape) * mean_keys(shape) * MLA.width + 2 * rows * (MLA.width + MLA.latent))


def at_axes(shape: Shape, values: Mapping[str, int]) -> Shape:
    """Keeps as many of the query tokens as divide the rows."""
    q_len = next(tokens for tokens in range(shape["q_len"], 0, -1) if values["rows"] % tokens == 0)
    sizes = values["rows"] // q_len, q_len, values["batch"], values["kv_len"]
    return {**shape, **dict(zip(OP.sizes, sizes, strict=True))}


def also_serves(shape: Shape) -> list[Shape]:
    """Other page sizes. A small batch grows, since the top row of a table takes larger ones too."""
    batch = max(shape["batch"], min(RAGGED_BATCH, MORE_TOKENS_ROWS // (shape["heads"] * shape["q_len"])))
    sizes = [shape["page_size"], *(OTHER_PAGE_SIZES if shape["page_size"] == PAGE_SIZE else ())]
    return [other for size in sizes if (other := {**shape, "batch": batch, "page_size": size}) != shape]


OPERATION = Operation(
    signature=OP,
    keys_for=keys_for,
    flops=flops,
    traffic=traffic,
    baseline="portable",
    grid=grid,
    at_axes=at_axes,
    family=lambda form: form["kv_dtype"] == "fp8",
    also_serves=also_serves,
    has_library=False,
    any_length_from=UNBOUNDED,
)
