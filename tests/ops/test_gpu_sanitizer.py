"""A sample of each variant's configs under compute-sanitizer."""

import pytest

from autotune.runtime.launcher import describe_gpu
from tests.covering import covering, space_of
from tests.ops.qsa.sample import FOR_DECODE, SPACE
from tests.ops.small import SHAPES
from tests.sanitizer import MARKS, require_clean

pytestmark = MARKS


def own_sizes(op, candidate, tool):
    """racecheck holds a warp at the wait of a cluster's barrier until its whole block has come to that wait.

    wgmma's loading warps come last, so under racecheck a cluster that goes round its ring would never end.
    """
    if op != "fp8_block_gemm" or candidate.variant not in ("ring", "wgmma"):
        return {}
    config = candidate.config
    has_one_lap = tool == "racecheck" and candidate.variant == "wgmma" and config["split"] > 1
    return {"m": 70} | ({"k": config["split"] * config["stages"] * config["tile_k"]} if has_one_lap else {})


@pytest.mark.parametrize(
    ("op", "name"), [(op, name) for op in SHAPES if op != SPACE.op.name for name in space_of(op).variants]
)
def test_no_kernel_strays_or_races(gpu_kernels, tool, op, name):
    kernels = gpu_kernels(op, name) or pytest.skip("not for this card")
    sizes = (own_sizes(op, candidate, tool) for candidate, _ in covering(op, name, describe_gpu(0)))
    jobs = [(op, str(folder), form | own) for (folder, form), own in zip(kernels, sizes, strict=True)]
    require_clean(tool, "tests.ops.small", jobs)


def test_no_kernel_strays_from_pages_of_a_few_keys(gpu_kernels, tool):
    op = "paged_indexer_logits"
    kernels = (*gpu_kernels(op, "gather"), *gpu_kernels(op, "balanced_gather"))
    jobs = [(op, str(folder), {"page_size": size}) for folder, _ in kernels for size in (1, 3)]
    require_clean(tool, "tests.ops.small", jobs)


def test_no_kernel_of_qwens_scores_strays_or_races(builder, tool):
    form = SPACE.op.forms[0]
    builds = [builder.build(SPACE, c, form, describe_gpu(0).arch) for c in (*SPACE.fallbacks, *FOR_DECODE)]
    require_clean(tool, "tests.ops.small", [(SPACE.op.name, str(build.result().folder), form) for build in builds])
