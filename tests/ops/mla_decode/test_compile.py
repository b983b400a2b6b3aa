"""Every variant of the search space compiles for each card that it claims, with no GPU."""

import re

import pytest

from autotune.ops import Scope
from autotune.runtime.plans import load_plan
from tests.ops.mla_decode.sample import OP, SPACE, builds_for, shape
from tests.samples import A100, H100, L4


def shared_bytes(kernel):
    return [int(size) for size in re.findall(r"shared=(\d+),", (kernel.folder / "plan.py").read_text())]


def least_shared_bytes(candidate, form, gpu):
    """Of the cards that may get this kernel. Triton chooses its own amount, which the space can only estimate."""
    if "fits_shared_memory" in SPACE.variants[candidate.variant].constraints:
        return SPACE.traits(candidate, shape(**form), gpu)["shared_bytes"]
    return L4.shared_bytes_per_block


@pytest.mark.parametrize("gpu", [pytest.param(A100, marks=pytest.mark.slow), H100], ids=["sm_80", "sm_90a"])
@pytest.mark.parametrize("name", [name for name in SPACE.variants if not name.endswith("_invariant")])
def test_every_knob_value_compiles_within_its_shared_memory_and_scratch(builder, name, gpu):
    builds = builds_for(builder, name, gpu)
    assert builds or (gpu is A100 and SPACE.variants[name].backend == "cuda")
    for (candidate, dtype, kv_dtype), build in builds.items():
        kernel, form = build.result(), {"dtype": dtype, "kv_dtype": kv_dtype}
        if SPACE.variants[name].backend == "triton":
            assert max(shared_bytes(kernel)) <= least_shared_bytes(candidate, form, gpu), candidate
        plan = load_plan(kernel.folder)
        for heads, q_len, batch in [(16, 1, 1), (128, 1, 256), (20, 4, 1000), (128, 512, 2), (1, 1, 70000), (16, 1, 0)]:
            call = OP.signature.dense_call(**shape(heads, q_len, batch, 1 << 20, **form))
            most = max(64 << 20, 2 * batch * call.rows * 1024)
            assert plan.broken_constraint(call, gpu) or plan.scratch_bytes(call, gpu) <= most, (candidate, call)


@pytest.mark.parametrize("kv_dtype", ["bf16", "fp8"])
def test_a_card_with_99_kb_of_shared_memory_has_a_fast_fallback(kv_dtype):
    for heads in (16, 128):
        fitting = [c for c in SPACE.fallbacks if not SPACE.broken_constraint(c, shape(heads, kv_dtype=kv_dtype), L4)]
        assert fitting[0].variant == "portable"


@pytest.mark.parametrize("gpu", [A100, L4, H100], ids=lambda gpu: gpu.name)
@pytest.mark.parametrize("kv_dtype", ["bf16", "fp8"])
def test_every_shape_of_the_quick_grid_has_a_candidate(gpu, kv_dtype):
    shapes = OP.usual_shapes(OP.key(shape(kv_dtype=kv_dtype)), Scope(quick=True))
    assert shapes and all(SPACE.feasible(one, gpu) for one in shapes)
