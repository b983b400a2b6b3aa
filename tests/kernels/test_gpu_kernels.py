"""The hard cases of every generated GEMM variant, on a real GPU. Small whole numbers make the answers exact."""

import pytest
import torch

from autotune.codegen.recipe import Entry, Recipe
from autotune.measure import gate
from autotune.measure.pinned import pinned
from autotune.ops.problem import problem
from autotune.runtime.launcher import card, describe_gpu
from autotune.runtime.symbols import Trace
from tests.kernels.sample import GENERATED, SPACE, covering
from tests.samples import OP, shape

pytestmark = pytest.mark.gpu

LATE_COPY = """
extern "C" __global__ void late_copy(short* to, const short* from, int count, long long cycles) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
  for (long long start = clock64(); clock64() - start < cycles;) {}
  for (int i = threadIdx.x; i < count; i += blockDim.x) to[i] = from[i];
}
"""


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


def late_copier(builder, threads=256):
    """A kernel that lets the next one start at once, and writes only after some cycles."""
    folder = builder.follow(Recipe("cuda", describe_gpu(0).arch, LATE_COPY, {}, [Entry("late_copy")])).result().folder

    def late_copy(*arguments):
        trace, own = Trace(), card(0)
        with own.current(folder):
            own.launch(folder / "late_copy.cubin", [1], threads=threads).write(trace, own.current_stream(0), *arguments)
        bound = trace.compile("late_copy")()
        bound[0](bound)

    return late_copy


def in_bf16(kernels):
    return {name: kernel for (name, dtype), kernel in kernels.items() if dtype == "bf16"}


def whole_numbers(*size):
    return torch.randint(-2, 3, size, device="cuda").bfloat16()


def product(x, weight):
    return (x.double() @ weight.double().T).to(x.dtype)


def nans(*size):
    return torch.full(size, torch.nan, dtype=torch.bfloat16, device="cuda")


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


def test_offsets_beyond_32_bits_reach_the_far_rows(kernels):
    rows, stride = 136, 2**24 + 8
    buffer = torch.empty(rows, stride, dtype=torch.bfloat16, device="cuda")
    x, weight, out = buffer[:, :256], buffer[:, 256:512], buffer[:, 512 : 512 + rows]
    x.copy_(whole_numbers(rows, 256))
    weight.copy_(whole_numbers(rows, 256))
    for name, kernel in in_bf16(kernels).items():
        assert torch.equal(kernel(x, weight, out=out.fill_(torch.nan)), product(x, weight)), name


@pytest.mark.parametrize(("late", "static_weight"), [("x", True), ("x", False), ("weight", False), ("out", True)])
def test_nothing_is_read_or_written_before_the_previous_kernel_ends(kernels, builder, late, static_weight):
    late_copy = late_copier(builder)
    tensors = {"x": whole_numbers(8, 512), "weight": whole_numbers(64, 512), "out": nans(8, 64)}
    expected, source, target = product(tensors["x"], tensors["weight"]), tensors[late].clone(), tensors[late]
    for name, kernel in in_bf16(kernels).items():
        kernel(**tensors, static_weight=static_weight)  # binds it, so that the launch below is prompt
        target.fill_(torch.nan)
        late_copy(target.data_ptr(), source.data_ptr(), source.numel(), 400_000)
        kernel(**tensors, static_weight=static_weight)
        assert torch.equal(tensors["out"], expected), name


@pytest.mark.parametrize("kernels", ["wgmma"], indirect=True)
def test_a_previous_kernel_that_takes_seconds_trips_no_barrier(kernels, builder):
    kernel, x, weight = next(iter(in_bf16(kernels).values())), whole_numbers(8, 65536), whole_numbers(64, 65536)
    kernel(x, weight, static_weight=True)
    late_copier(builder)(0, 0, 0, 5_000_000_000)
    assert torch.equal(kernel(x, weight, static_weight=True), product(x, weight))


def test_calls_on_several_streams_share_nothing(kernels):
    weight, inputs = whole_numbers(264, 8192), [whole_numbers(16, 8192) for _ in range(4)]
    streams, expected = [torch.cuda.Stream() for _ in inputs], [product(x, weight) for x in inputs]
    for name, kernel in in_bf16(kernels).items():
        torch.cuda.synchronize()
        outputs = []
        for stream in streams:
            with torch.cuda.stream(stream):
                torch.cuda._sleep(1_000_000)  # so that the calls queue up, and then run together
        for stream, x in list(zip(streams, inputs, strict=True)) * 3:
            with torch.cuda.stream(stream):
                outputs.append(kernel(x, weight))
        torch.cuda.synchronize()
        assert torch.equal(torch.stack(outputs), torch.stack(expected * 3)), name


def test_a_graph_still_replays_after_larger_calls_and_other_captures(kernels):
    x, large, weight = whole_numbers(8, 2048), whole_numbers(64, 2048), whole_numbers(64, 2048)
    graphs = {}
    for name, kernel in in_bf16(kernels).items():
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()
            graphs[name] = graph, kernel(x, weight)
            graph.capture_end()
        kernel(large, weight)
    torch.cuda.empty_cache()
    for name, (graph, out) in graphs.items():
        x.copy_(whole_numbers(8, 2048))
        graph.replay()
        assert torch.equal(out, product(x, weight)), name


def test_a_launch_that_fails_raises(builder):
    with pytest.raises(RuntimeError, match="launching late_copy failed with CUDA_ERROR_INVALID_VALUE"):
        late_copier(builder, threads=2048)(0, 0, 0, 0)
    with pytest.raises(RuntimeError, match=r"late_copy has parameters of \[8, 8, 4, 8\] bytes"):
        late_copier(builder)(0, 0)
