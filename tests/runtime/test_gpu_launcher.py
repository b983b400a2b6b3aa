"""What only a real driver can show about the launcher."""

import contextlib
import importlib
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cuda.bindings import driver as cu

import autotune
from autotune.emit.cached import cached_package, import_package
from autotune.measure import on_gpu
from autotune.runtime import launcher
from autotune.runtime.driver import checked
from autotune.spaces.space import load_space
from autotune.tables.catalog import Listing
from autotune.tables.store import Results
from tests.runtime.test_launcher import encoder
from tests.samples import LAUNCH, OP, row, write_results, write_space

pytestmark = pytest.mark.gpu

# With its shared memory a block takes an SM to itself, so 8 SMs cannot hold a cluster of 16.
SIZE_OF_CLUSTER = """
extern "C" __global__ void fill(short* out) { if (blockIdx.x == 0) out[threadIdx.x] = {{ tile }}; }
"""


@pytest.fixture(scope="module")
def blocks(tmp_path_factory, builder):
    """blocks(m) makes a call, and gives the size of the cluster that served it. Each m is a layout of its own."""
    folder, gpu = tmp_path_factory.mktemp("package"), launcher.describe_gpu(0)
    if (gpu.arch, gpu.sms) != (90, 132):
        pytest.skip(f"{gpu.name} may have no room for a cluster of 16")
    launch = LAUNCH | {"grid": ["tile"], "cluster": "tile", "threads": 32, "shared": 200 << 10, "chained": True}
    fallbacks = {"fallbacks": [{"variant": "tiny", "config": {"tile": 1}}]}
    space = write_space(folder, SIZE_OF_CLUSTER, knobs={"tile": [1, 16]}, scratch={}, launches=[launch], file=fallbacks)
    results = Results(write_results(folder / "results", [row(8, "tiny", {"tile": 16}, n=32, k=8)], gpu))
    kernels = import_package(cached_package([Listing(load_space(OP, [space]), results.tables(OP))], builder, print))
    x = torch.zeros(32, 8, dtype=torch.bfloat16, device="cuda")
    return lambda m: kernels.qkv_a_gemm(x[:m], x).view(torch.int16)[0, 0]


@pytest.fixture(scope="module")
def green():
    return torch.cuda.GreenContext.create(8, 0)


@contextlib.contextmanager
def current(context):
    context.set_context()
    try:
        yield
        torch.cuda.synchronize()
    finally:
        context.pop_context()  # which raises unless the context is still current


def test_a_large_cluster_serves_ordinary_streams_graphs_and_new_threads(blocks):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = blocks(1)
    graph.replay()
    with ThreadPoolExecutor(1) as thread:
        assert [captured.item(), blocks(1).item(), thread.submit(blocks, 1).result().item()] == [16] * 3


def test_a_first_call_in_a_green_context_stays_in_it_and_runs_the_fallback(blocks, green):
    with current(green):
        assert blocks(2).item() == 1
    assert blocks(2).item() == 16


def test_a_bound_layout_runs_the_fallback_on_a_green_stream(blocks, green):
    assert blocks(3).item() == 16
    with torch.cuda.stream(green.Stream()):
        assert blocks(3).item() == 1
    assert blocks(3).item() == 16


def test_a_bound_layout_runs_the_fallback_once_the_default_stream_is_green(blocks, green):
    assert blocks(4).item() == 16
    with current(green):
        assert blocks(4).item() == 1


def test_preload_loads_every_shipped_kernel_and_each_has_the_parameters_of_its_cubin():
    kernels = autotune.load()
    own = importlib.import_module(f"{kernels.__name__}.runtime.launcher")
    cubins = list(kernels._KERNELS.glob(f"sm_{own.describe_gpu(0).arch}/**/*.cubin"))
    free, start = torch.cuda.mem_get_info()[0], time.perf_counter()
    kernels.preload()
    print(f"{len(cubins)} cubins: {time.perf_counter() - start:.2f} s, {free - torch.cuda.mem_get_info()[0] >> 20} MiB")

    loads = own._load.cache_info().misses
    for cubin in cubins:
        function, count = own._load(cubin, 0), len(own._parameter_sizes(cubin, 0))
        assert checked(cu.cuFuncIsLoaded(function), "") == cu.CUfunctionLoadingState.CU_FUNCTION_LOADING_STATE_LOADED
        assert count and cu.cuFuncGetParamInfo(function, count)[0] == cu.CUresult.CUDA_ERROR_INVALID_VALUE, cubin
    assert cubins and own._load.cache_info().misses == loads


def test_the_driver_encodes_a_tensor_map_and_refuses_a_misaligned_tensor():
    if (arch := launcher.describe_gpu(0).arch) < 90:
        pytest.skip("TMA needs sm_90")
    tensor, encode = (
        torch.zeros(9, 64, device="cuda").half(),
        encoder(arch, 8, lambda rows: ([rows, 64], [64], [8, 64])),
    )
    assert len({encode(tensor.data_ptr()), encode(tensor[1:].data_ptr()), encode(tensor.data_ptr(), 9)}) == 3
    with pytest.raises(RuntimeError, match="CUDA_ERROR_INVALID_VALUE"):
        encode(tensor[:, 1:].data_ptr())


def test_nvidia_smi_knows_the_card_and_its_driver():
    assert int(on_gpu.describe_host().software["driver_version"].partition(".")[0]) > 500
