"""The Triton kernels against the reference, with no GPU. In fp16 only: the interpreter's bf16 product is wrong."""

import functools

import pytest

from tests.ops.mla_decode.interpreted import error_in_the_gate
from tests.ops.mla_decode.sample import SPACE, covering, shape
from tests.samples import A100

TRITON = [name for name, variant in SPACE.variants.items() if variant.backend == "triton"]
CANDIDATES = [(c, cache) for name in TRITON for cache in ("fp16", "fp8") for c in covering(name, A100, cache)]


def error(process, folder, candidate, lengths, causal=True, **sizes):
    run = functools.partial(error_in_the_gate, causal=causal)
    return process.call(120, run, candidate, shape(batch=len(lengths), dtype="fp16", **sizes), lengths, folder)


@pytest.mark.parametrize(("candidate", "kv_dtype"), CANDIDATES, ids=str)
def test_partial_tiles_pass_the_gate(process, tmp_path, candidate, kv_dtype):
    sizes = {"heads": 11, "q_len": 3, "kv_len": 63, "page_size": 48, "kv_dtype": kv_dtype}
    assert error(process, tmp_path, candidate, [2, 63], **sizes) < 2**-10


@pytest.mark.parametrize(
    ("lengths", "sizes"),
    [
        ([2100], {"heads": 2, "kv_len": 4096}),
        ([65, -1], {"heads": 1, "q_len": 3, "kv_len": 200, "page_size": 1, "kv_dtype": "fp8"}),
        ([1, 100], {"heads": 2, "q_len": 2, "kv_len": 128, "page_size": 256, "causal": False}),
    ],
    ids=["more runs than a step of the merge", "a run that some tokens do not see", "no mask"],
)
def test_runs_merge(process, tmp_path, lengths, sizes):
    candidate = next(c for c in SPACE.fallbacks if c.variant == "portable" and c.config["tile_rows"] == 16)
    assert error(process, tmp_path, candidate, lengths, **sizes) < 2**-10
