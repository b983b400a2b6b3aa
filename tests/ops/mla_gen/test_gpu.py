"""The hard cases of every variant of the absorb products, on a real GPU. Small whole numbers make the answers exact."""

from typing import NamedTuple

import pytest
import torch

from autotune.measure import gate
from autotune.measure.pinned import pinned
from autotune.ops.problem import Function, problem
from autotune.runtime.launcher import describe_gpu
from autotune.runtime.tensors import DTYPES
from tests.ops.mla_gen.sample import OP, SAMPLE, SPACE, engine_views, product, shape, width
from tests.tensors import whole_numbers

pytestmark = pytest.mark.gpu

N = 512  # which every tile divides


class Kernel(NamedTuple):
    name: str
    function: Function
    k: int
    layout: str
    dtype: str

    def call(self, x, weight, out=None):
        return self.function(x, weight, out=out)

    def views(self, heads, tokens, head_major=False):
        return engine_views(heads, tokens, self.k, N, self.layout, head_major, dtype=DTYPES[self.dtype], device="cuda")


@pytest.fixture(scope="module")
def builds(builder):
    gpu = describe_gpu(0)
    return [
        (candidate, k, form, builder.build(SPACE, candidate, form, gpu.arch))
        for variant in reversed(SAMPLE.values())  # Triton first, as it is the slowest to compile
        for candidate in variant
        for form in OP.forms
        if not SPACE.broken_constraint(candidate, shape(1, 1, k := width(candidate), N), gpu)
    ]


@pytest.fixture(scope="module", params=list(SAMPLE))
def kernels(request, builds):
    return [
        Kernel(f"{candidate} {form}", pinned(OP.name, build.result().folder), k, **form)
        for candidate, k, form, build in builds
        if candidate.variant == request.param
    ]


def in_bf16(kernels):
    return [kernel for kernel in kernels if kernel.dtype == "bf16"]


def only(*variants):
    return pytest.mark.parametrize("kernels", variants, indirect=True)


@pytest.mark.parametrize(("heads", "tokens"), [(1, 1), (3, 83)])
def test_partial_tiles_pass_the_gate(kernels, heads, tokens):
    faults = {}
    for name, call, k, layout, dtype in kernels:
        try:
            gate.verify(problem(OP.name), call, shape(heads, tokens, k, N, layout, dtype), "cuda", gaps=True)
        except gate.Wrong as wrong:
            faults[name] = str(wrong)
    assert faults == {}


@pytest.mark.parametrize("head_major", [False, True])
def test_an_engines_views_are_honoured_and_the_rest_of_its_query_stays(kernels, head_major):
    for kernel in kernels:
        x, weight, out, joined = kernel.views(5, 19, head_major)
        kernel.call(x, weight, out)
        assert torch.equal(out, product(x, weight)) and joined[..., N:].isnan().all(), kernel.name


@only("unaligned")
def test_the_last_fallback_takes_odd_sizes_and_addresses(kernels):
    for kernel in kernels:
        x, weight, out, joined = kernel.views(3, 5)
        x, weight, out = x[..., 1:-2], weight[:, 1:-2, 3:], out[..., 3:]
        kernel.call(x, weight, out)
        assert torch.equal(out, product(x, weight)) and joined[..., :3].isnan().all(), kernel.name


@only("burst", "portable", "cublas")
def test_the_others_decline_an_odd_address(kernels):
    x, weight, _, joined = kernels[0].views(3, 5)
    with pytest.raises(gate.Wrong, match="its constraint aligned"):
        kernels[0].call(x, weight, joined[..., 1 : N + 1])


def test_an_infinity_or_nan_stays_in_its_own_token_output_and_head(kernels):
    for kernel in in_bf16(kernels):
        x, weight, out, _ = kernel.views(2, 19)
        expected = product(x, weight)
        x[18, 0, -1], weight[1, 0, 39] = torch.inf, torch.nan
        expected[18, 0], expected[:, 1, 39] = torch.nan, torch.nan
        kernel.call(x, weight, out)
        assert torch.equal(out.nan_to_num(0.5, 0.5, 0.5), expected.nan_to_num(0.5)), kernel.name


@only("burst", "portable", "unaligned")
def test_sums_beyond_the_range_of_fp16_cancel(kernels):
    for kernel in (kernel for kernel in kernels if kernel.dtype == "fp16"):
        x, weight, out, _ = kernel.views(1, 1)
        x.zero_()
        x[..., :8], x[..., 30], x[..., -8:] = 60000, 1, -60000
        assert (kernel.call(x, weight.fill_(1), out) == 1).all(), kernel.name


@only("portable", "unaligned", "cublas")
@pytest.mark.parametrize(("heads", "tokens"), [(65537, 1), (1, 64 * 65536 + 1)])
def test_more_heads_or_token_tiles_than_a_grid_axis_holds(kernels, heads, tokens):
    kernel = next(kernel for kernel in in_bf16(kernels) if kernel.layout == "n_major")
    x, weight = whole_numbers(tokens, heads, 8, device="cuda"), whole_numbers(heads, 8, 8, device="cuda")
    assert torch.equal(kernel.call(x, weight), product(x, weight))
