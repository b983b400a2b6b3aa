"""The emitted package on a real GPU, with one generated kernel as the only row of this card's table."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from autotune.measure import gate
from autotune.ops.problem import problem
from autotune.runtime.launcher import describe_gpu
from tests.ops.qkv_a_gemm.test_gpu_kernels import product, whole_numbers
from tests.packages import load_alone
from tests.samples import OP, fresh, link_server_environment, row, shape, write_results

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:qkv_a_gemm at")]

N, K = 64, 128
RING = {"tile_m": 8, "tile_n": 16, "tile_k": 64, "warps": 4, "stages": 2, "split": 1, "ahead": 256}
SERVER = f"""
import importlib, sys, warnings
sys.path[:0] = sys.argv[2:]
import torch
kernels = importlib.import_module(sys.argv[1])
warnings.simplefilter("error", kernels.UntunedWarning)
x, weight = torch.ones(3, {K}, device="cuda").half(), torch.full(({N}, {K}), 2, device="cuda").half()
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    out = kernels.qkv_a_gemm(x, weight)
    warnings.simplefilter("ignore")
    by_cublas = kernels.qkv_a_gemm(x, weight[:8])
graph.replay()
print(set(out.flatten().tolist() + by_cublas.flatten().tolist()))
"""


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    gpu = describe_gpu(0)
    rows = fresh([row(8, "ring", RING, n=N, k=K)], gpu=gpu)
    return load_alone(write_results(tmp_path_factory.mktemp("results"), rows, gpu))


def test_a_fresh_process_with_only_torch_and_cuda_bindings_captures_its_first_calls(kernels, tmp_path):
    paths = Path(kernels.__file__).parent.parent, link_server_environment(tmp_path)
    serve = [sys.executable, "-I", "-S", "-c", SERVER, kernels.__name__, *paths]
    run = subprocess.run(serve, capture_output=True, text=True)
    assert run.stdout == f"{{{2.0 * K}}}\n", run.stderr


def test_the_top_row_serves_larger_calls(kernels):
    x, weight = whole_numbers(1000, K), whole_numbers(N, K)
    assert torch.equal(kernels.qkv_a_gemm(x, weight), product(x, weight))


def test_more_tokens_than_a_grid_axis_holds_are_all_computed(kernels):
    x, weight = whole_numbers(8 * 65536 + 1, K), whole_numbers(N, K)
    with pytest.warns(kernels.UntunedWarning, match="grid"):
        assert torch.equal(kernels.qkv_a_gemm(x, weight), product(x, weight))
    with pytest.warns(kernels.UntunedWarning):
        assert torch.equal(kernels.qkv_a_gemm(x[:, 1:], weight[:, 1:]), product(x[:, 1:], weight[:, 1:]))


def test_misaligned_and_broadcast_tensors_run_a_fallback_with_one_warning(kernels):
    x, weight = whole_numbers(5, K + 1), whole_numbers(N, K)
    with pytest.warns(kernels.UntunedWarning, match="needs `aligned`") as caught:
        for view in (x[:, 1:], x[:, :K], x[0, :K].expand(5, K), x.flatten()[1 : 1 + 4 * K].view(4, K)):
            assert torch.equal(kernels.qkv_a_gemm(view, weight), product(view, weight))
    assert len(caught) == 1


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 1, 1), (3, 1001, 7001), (1, 8, 65536), (16, 136, 16384), (70, 3072, 1536)]
)
def test_an_untuned_shape_warns_and_passes_the_gate(kernels, m, n, k, dtype):
    with pytest.warns(kernels.UntunedWarning, match="tilefit tune"):
        assert gate.verify(problem(OP.name), kernels.qkv_a_gemm, shape(m, n, k, dtype), "cuda") < 2**-8


@pytest.mark.parametrize(("m", "n"), [(1, 8), (2, 512), (16, 2112), (100, 136), (700, 2624)])
def test_a_fallback_keeps_sums_beyond_the_range_of_fp16(kernels, m, n):
    x = torch.zeros(m, 8192, dtype=torch.float16, device="cuda")
    x[:, :8], x[:, 4000], x[:, -8:] = 60000, 1, -60000
    with pytest.warns(kernels.UntunedWarning):
        assert kernels.qkv_a_gemm(x, x.new_ones(n, 8192)).unique().tolist() == [1]


def test_torch_compile_takes_it_whole_at_any_batch_size(kernels):
    weight = whole_numbers(N, K)
    layer = torch.compile(lambda x: kernels.qkv_a_gemm(-x, weight) * 2, fullgraph=True, dynamic=True)
    for x in (whole_numbers(3, K), whole_numbers(40, K)):
        assert torch.equal(layer(x), -2 * product(x, weight))


def test_threads_do_not_mix_their_arguments(kernels):
    weight, inputs = whole_numbers(N, K), whole_numbers(400, 8, K)
    with ThreadPoolExecutor(4) as threads:
        outputs = list(threads.map(lambda x: kernels.qkv_a_gemm(x, weight), inputs))
    assert torch.equal(torch.cat(outputs), product(inputs.flatten(0, 1), weight))
