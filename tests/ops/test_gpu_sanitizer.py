"""A sample of each variant's configs under compute-sanitizer."""

import pytest

from autotune.runtime.launcher import describe_gpu
from tests.covering import space_of
from tests.ops.qsa.sample import FOR_DECODE, SPACE
from tests.ops.small import SHAPES
from tests.sanitizer import MARKS, require_clean

pytestmark = MARKS


@pytest.mark.parametrize(
    ("op", "name"), [(op, name) for op in SHAPES if op != SPACE.op.name for name in space_of(op).variants]
)
def test_no_kernel_strays_or_races(gpu_kernels, tool, op, name):
    kernels = gpu_kernels(op, name) or pytest.skip("not for this card")
    require_clean(tool, "tests.ops.small", [(op, str(folder), form) for folder, form in kernels])


def test_no_kernel_strays_from_pages_of_a_few_keys(gpu_kernels, tool):
    op = "paged_indexer_logits"
    kernels = (*gpu_kernels(op, "gather"), *gpu_kernels(op, "balanced_gather"))
    jobs = [(op, str(folder), {"page_size": size}) for folder, _ in kernels for size in (1, 3)]
    require_clean(tool, "tests.ops.small", jobs)


def test_no_kernel_of_qwens_scores_strays_or_races(builder, tool):
    form = SPACE.op.forms[0]
    builds = [builder.build(SPACE, c, form, describe_gpu(0).arch) for c in (*SPACE.fallbacks, *FOR_DECODE)]
    require_clean(tool, "tests.ops.small", [(SPACE.op.name, str(build.result().folder), form) for build in builds])
