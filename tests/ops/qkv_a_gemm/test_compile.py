"""Every built-in variant compiles for each card that it claims, with no GPU."""

import pytest

from autotune.codegen.recipe import CompileError
from tests.ops.qkv_a_gemm.sample import GENERATED, SPACE, covering
from tests.samples import A100, H100, OP, shape


@pytest.mark.parametrize("gpu", [A100, H100], ids=["sm_80", "sm_90a"])
@pytest.mark.parametrize("name", GENERATED)
def test_every_knob_value_compiles_and_no_cuda_kernel_spills(builder, name, gpu):
    candidates = covering(name, gpu)
    assert bool(candidates) == (gpu is H100 or name != "wgmma")
    builds = {
        str(candidate): builder.build(SPACE, candidate, OP.forms[i % len(OP.forms)], gpu.arch)
        for i, candidate in enumerate(candidates)
    }
    spilling = [candidate for candidate, build in builds.items() if build.result().spills]
    assert spilling == [] or SPACE.variants[name].backend == "triton"


@pytest.mark.parametrize("change", [{"tile_m": 12}, {"tile_n": 20}, {"tile_k": 32}], ids=str)
@pytest.mark.parametrize("name", ["ring", "wgmma"])
def test_a_config_that_would_skip_part_of_its_tile_does_not_compile(builder, name, change):
    config = next(c for c in SPACE.feasible(shape(16), H100) if c.variant == name).config
    with pytest.raises(CompileError):
        builder.build(SPACE, SPACE.candidate(name, config | change), OP.forms[0], H100.arch).result()


@pytest.mark.parametrize("gpu", [A100, H100], ids=["sm_80", "sm_90a"])
@pytest.mark.parametrize(("n", "k"), [(2112, 7168), (576, 2048), (24576, 1536), (8, 8), (1001, 77)])
@pytest.mark.parametrize("m", [1, 17, 100, 16384])
def test_any_shape_has_a_generated_candidate(gpu, m, n, k):
    assert SPACE.feasible(shape(m, n, k), gpu)
