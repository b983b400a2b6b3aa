"""The hard cases of every generated GEMM variant, on a real GPU. Small whole numbers make the answers exact."""

import pytest
import torch

from autotune.measure import gate
from autotune.measure.pinned import pinned
from autotune.ops.problem import problem
from autotune.runtime.launcher import describe_gpu
from tests.late import late_copier
from tests.ops.qkv_a_gemm.sample import GENERATED, SPACE, covering
from tests.samples import OP, shape

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module", params=GENERATED)
def kernels(request, builder):
    """{(name, dtype): function} for a sample of one variant's configs."""
    gpu = describe_gpu(0)
    builds = {
        (str(candidate), form["dtype"]): builder.build(SPACE, candidate, form, gpu.arch)
        for candidate in covering(request.param, gpu, pairs=True)
        for form in OP.forms
    }
    if not builds:
        pytest.skip(f"{request.param} does not run on {gpu.name}")
    return {key: pinned(OP.name, build.result().folder, dirty_scratch=True) for key, build in builds.items()}


def in_bf16(kernels):
    return {name: kernel for (name, dtype), kernel in kernels.items() if dtype == "bf16"}


def whole_numbers(*size):
    return torch.randint(-2, 3, size, device="cuda").bfloat16()


def product(x, weight):
    return (x.double() @ weight.double().T).to(x.dtype)


@pytest.mark.parametrize(("m", "n", "k"), [(1, 8, 8), (7, 24, 72), (33, 200, 1096), (129, 136, 8200), (300, 2112, 520)])
def test_partial_tiles_and_empty_splits_pass_the_gate(kernels, m, n, k):
    faults = {}
    for (name, dtype), kernel in kernels.items():
        try:
            gate.verify(problem(OP.name), kernel, shape(m, n, k, dtype), "cuda", gaps=True)
        except gate.Wrong as wrong:
            faults[name, dtype] = str(wrong)
    assert faults == {}


def test_an_infinity_or_nan_stays_in_its_own_row_and_column(kernels):
    x, weight = whole_numbers(19, 1096), whole_numbers(40, 1096)
    x[18, 1095], weight[39, 0] = torch.inf, torch.nan
    for name, kernel in in_bf16(kernels).items():
        out = kernel(x, weight)
        assert torch.equal(out[:18, :39], product(x[:18], weight[:39])), name
        assert not out[18].isfinite().any() and out[:, 39].isnan().all(), name


def test_sums_beyond_the_range_of_fp16_cancel(kernels):
    x = torch.zeros(1, 8192, dtype=torch.float16, device="cuda")
    x[0, :8], x[0, 4000], x[0, -8:] = 60000, 1, -60000
    for (name, dtype), kernel in kernels.items():
        if dtype == "fp16":
            assert kernel(x, x.new_ones(8, 8192)).tolist() == [[1] * 8], name


@pytest.mark.parametrize("kernels", ["wgmma"], indirect=True)
def test_a_previous_kernel_that_takes_seconds_trips_no_barrier(kernels, builder):
    kernel, x, weight = next(iter(in_bf16(kernels).values())), whole_numbers(8, 65536), whole_numbers(64, 65536)
    kernel(x, weight, static_weight=True)
    late_copier(builder)(0, 0, 0, 5_000_000_000)
    assert torch.equal(kernel(x, weight, static_weight=True), product(x, weight))
