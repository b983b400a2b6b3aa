"""A few configs of qsa_scores, with every knob value between them, and a small shape for each."""

from autotune.ops import Scope, operation
from autotune.spaces.space import load_space

SPACE = load_space(operation("qsa_scores"))
INDEXERS = [(4, 128), (4, 256), (16, 256)]
SEARCHED = [
    SPACE.candidate("portable", dict(zip(SPACE.variants["portable"].entry.knobs, values, strict=True)))
    for values in [(4, 128, 8, 128, 2), (4, 128, 64, 128, 8), (4, 256, 32, 64, 2)]
]
CANDIDATES = [*SPACE.fallbacks, *SEARCHED]
FOR_DECODE = [SPACE.candidate("decode", {"warps": warps, "tiles": tiles}) for warps, tiles in [(8, 2), (4, 4), (4, 1)]]


def usual_shapes(heads, width):
    return SPACE.op.usual_shapes({"heads": heads, "head_dim": width, "dtype": "bf16"}, Scope())


def small_shape(candidate, dtype, **changes):
    """Its heads leave part of the tile empty."""
    heads, width = candidate.config.get("tile_heads", 4) - 1, candidate.config.get("tile_width", 128)
    sizes = (11, 70) if candidate.variant == "unaligned" else (heads, width)
    return {"q_len": 3, "batch": 3, "kv_len": 1100, "heads": sizes[0], "head_dim": sizes[1], "dtype": dtype} | changes
