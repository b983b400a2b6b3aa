"""A few configs of each variant, and the views that serving engines pass."""

import torch

from autotune.ops import operation
from autotune.spaces.space import load_space
from tests.tensors import whole_numbers

OP = operation("mla_gen_pre")
SPACE = load_space(OP)


def _candidates(variant, *rows):
    knobs = SPACE.variants[variant].entry.knobs
    return [SPACE.candidate(variant, dict(zip(knobs, row, strict=True))) for row in rows]


SAMPLE = {
    "burst": _candidates(
        "burst",
        (64, 8, 1, 16, 16, 1, 2),  # one warp
        (128, 8, 1, 64, 64, 4, 2),  # more shares than runs
        (128, 16, 4, 256, 32, 1, 0),
        (192, 48, 1, 64, 32, 2, 2),  # an odd number of steps
        (256, 16, 1, 32, 16, 2, 0),
        (512, 8, 1, 16, 16, 8, 0),
        (512, 32, 1, 32, 32, 4, 2),
        (512, 64, 1, 128, 32, 2, 2),  # the most registers
    ),
    "portable": _candidates("portable", (16, 64, 64, 4, 4), (64, 128, 64, 4, 4)),
    "unaligned": [SPACE.fallbacks[-1]],
    "cublas": SPACE.vendors(),
}


def shape(heads, tokens, k=128, n=512, layout="n_major", dtype="bf16"):
    return {"heads": heads, "tokens": tokens, "k": k, "n": n, "layout": layout, "dtype": dtype}


def product(x, weight):
    return torch.einsum("thk,hkn->thn", x.double(), weight.double()).to(x.dtype)


def engine_views(heads, tokens, k, n, layout, head_major=False, **options):
    """Slices of a wider query, of kv_b_proj and of a joined query. Gives that last buffer too, which is all NaN."""

    def activations(width):
        if head_major:
            return whole_numbers(heads, tokens, width, **options).transpose(0, 1)
        return whole_numbers(tokens, heads, width, **options)

    if layout == "k_major":
        weight = whole_numbers(heads, 128 + n, k, **options)[:, 128:].mT
    else:
        weight = whole_numbers(heads, k + 128, n, **options)[:, :k]
    joined = activations(n + 64).fill_(torch.nan)
    return activations(k + 64)[..., :k], weight, joined[..., :n], joined


def width(candidate):
    """The CUDA kernel has its K built in. The others get one that ends in a partial tile."""
    return candidate.config["tile_k"] if candidate.variant == "burst" else 136
