"""What the launcher asks of the driver, which is a stand-in here. The cubins and the plans are real."""

import contextlib
import functools

import pytest
import torch
from cuda.bindings import driver as cu

from autotune.codegen.functions import function_of
from autotune.codegen.recipe import Entry, Recipe
from autotune.emit.cached import cached_package
from autotune.runtime import replay
from autotune.runtime.cubin import parameter_count
from autotune.runtime.dispatch import Dispatcher
from autotune.runtime.launcher import card
from autotune.runtime.plans import Unfit
from autotune.runtime.selection import UntunedWarning
from autotune.runtime.symbols import Trace
from autotune.runtime.tensor_map import ELEMENTS, L2_PROMOTION_256B, SWIZZLES, TensorMap
from autotune.spaces.space import load_space
from autotune.tables.catalog import Listing
from autotune.tables.store import Results
from tests.runtime.fake_driver import GREEN, GREEN_STREAM, PRIMARY, SIDE_STREAM, FakeDriver, attributes_of
from tests.samples import H100, LAUNCH, OP, row, write_results, write_space

CLUSTER, ALONE = 16, 1  # the blocks of the tuned kernel, and of the fallback


@pytest.fixture
def driver(monkeypatch):
    with FakeDriver(H100).installed(monkeypatch) as driver:
        yield driver


@pytest.fixture(scope="module")
def package(tmp_path_factory, builder):
    """The catalog and the folder of kernels for two architectures."""
    folder = tmp_path_factory.mktemp("package")
    space = write_space(
        folder,
        knobs={"tile": [CLUSTER, ALONE]},
        scratch={},
        launches=[LAUNCH | {"grid": ["tile"], "cluster": "tile"}],
        file={"fallbacks": [{"variant": "tiny", "config": {"tile": ALONE}}]},
    )
    results = Results(write_results(folder / "results", [row(8, "tiny", {"tile": CLUSTER})]))
    listing = Listing(load_space(OP, [space]), results.tables(OP), [80])
    return listing.catalog, cached_package([listing], builder, lambda _: None) / "kernels"


def bind(package, k=7168, dtype=torch.bfloat16):
    """Gives the call."""
    function = function_of(OP.name, {OP.name: Dispatcher(OP.signature, *package)}, lambda device: card(0))
    return functools.partial(function, torch.empty(8, k, dtype=dtype), torch.empty(2112, k, dtype=dtype))


def fill(package, index=0, grid=(1,), threads=32, **geometry):
    return card(index).launch(next(package[1].glob("sm_90/*/*/fill.cubin")), grid, threads=threads, **geometry)


@pytest.mark.parametrize(("before", "after"), [([], PRIMARY[:1]), ([PRIMARY[0], GREEN], [PRIMARY[0], GREEN])])
def test_a_thread_keeps_its_context_and_gets_one_only_if_it_has_none(driver, package, before, after):
    driver.stack = [*before]
    bind(package)()
    assert driver.stack == after
    assert {context for _, context in driver.loads} == {PRIMARY[0]}


def test_a_kernel_is_loaded_on_its_own_gpu_whichever_is_current(driver, package):
    driver.stack = PRIMARY[:1]
    fill(package, 1)
    assert ([context for _, context in driver.loads], driver.stack) == (PRIMARY[1:], PRIMARY[:1])


def test_a_driver_before_cuda_13_is_refused_before_anything_is_loaded(driver, package):
    driver.version = 12080
    with pytest.raises(RuntimeError, match=r"supports CUDA 12\.8, and these kernels need 13\.0\. Update the driver"):
        bind(package)()
    assert not driver.loads


@pytest.mark.parametrize(
    "first",
    [lambda package: bind(package)(), lambda package: replay.preload(package[1], "cuda")],
    ids=["call", "preload"],
)
def test_no_later_call_loads_a_kernel_and_no_call_of_the_driver_fails(driver, package, first):
    first(package)
    driver.launches.clear()
    loaded = sorted(image for image, _ in driver.loads)
    assert loaded == sorted(cubin.read_bytes() for cubin in (package[1] / "sm_90").rglob("*.cubin"))

    for sizes in ({}, {"dtype": torch.float16}, {"k": 64}):
        bind(package, **sizes)()
    assert (len(driver.loads), len(driver.launches), driver.failures) == (len(loaded), 3, [])


def test_preloading_for_the_cpu_does_nothing(driver, package):
    replay.preload(package[1], "cpu")
    assert not driver.loads


@pytest.mark.parametrize("streams", [[GREEN_STREAM, 0, GREEN_STREAM], [0, GREEN_STREAM, SIDE_STREAM]])
def test_a_fallback_serves_just_the_streams_that_have_no_room_for_a_cluster(driver, package, streams):
    run = bind(package)
    with pytest.warns(UntunedWarning, match="needs `a stream with room for its cluster`") as caught:
        for driver.stream in streams:
            run()
    assert driver.launches == [(ALONE if stream == GREEN_STREAM else CLUSTER, stream) for stream in streams]
    assert (len(caught), driver.failures, driver.stack) == (1, [], PRIMARY[:1])


def test_the_default_stream_follows_a_green_context_that_comes_and_goes(driver, package):
    run = bind(package)
    for driver.stack in ([PRIMARY[0]], [PRIMARY[0], GREEN], [PRIMARY[0], GREEN], [PRIMARY[0]]):
        run()
    assert [blocks for blocks, _ in driver.launches] == [CLUSTER, ALONE, ALONE, CLUSTER]


def test_the_driver_is_asked_once_about_a_stream_with_room(driver, package):
    run = bind(package)
    for driver.stream in [0, 0, SIDE_STREAM, 0, SIDE_STREAM]:
        run()
    assert driver.questions == 2


def test_with_no_fallback_a_cluster_that_does_not_fit_is_an_error(driver, package):
    driver.stream, (catalog, kernels) = GREEN_STREAM, package
    with pytest.raises(Unfit, match="no room for a cluster of fill"):
        bind((catalog._replace(fallbacks={}), kernels))()


PARAMETERS = """struct Block { char bytes[%d]; };
extern "C" __global__ void none() {}
extern "C" __global__ void three_more(int* to) { *to = 1; }
extern "C" __global__ void three(int* to, const __grid_constant__ Block block, float unused) { *to = block.bytes[*to]; }
"""


@pytest.mark.parametrize(("arch", "block_bytes"), [(80, 128), (90, 128), (90, 8192), (100, 128), (120, 8192)])
def test_a_cubin_says_how_many_parameters_each_entry_has(builder, arch, block_bytes):
    kernel = builder.follow(Recipe("cuda", arch, PARAMETERS % block_bytes, {}, [Entry("three")])).result()
    cubin = (kernel.folder / "three.cubin").read_bytes()
    assert [parameter_count(cubin, entry) for entry in ("none", "three_more", "three")] == [0, 1, 3]


def test_a_plan_that_passes_too_few_arguments_is_refused(driver, package):
    with pytest.raises(RuntimeError, match=r"fill has parameters of \[8\] bytes"):
        fill(package).write(Trace(), 0)


def test_a_configuration_is_packed_as_the_drivers_own_types_read_it(driver, package):
    trace, options = Trace(), dict(shared=1234, chained=True)
    size = trace.number(2)
    fill(package, 0, [size * 3, 5, 7], 96, cluster=4, **options).write(trace, trace.parameter(), trace.parameter())
    bound = trace.compile("fill")(4)
    bound[0](bound, SIDE_STREAM, 1 << 50)

    config, attributes = driver.last, attributes_of(driver.last)
    sizes = [getattr(config, f"{kind}Dim{axis}") for kind in ("grid", "block") for axis in "XYZ"]
    assert (sizes, config.sharedMemBytes, int(config.hStream)) == ([12, 5, 7, 96, 1, 1], 1234, SIDE_STREAM)
    assert [getattr(attributes["CLUSTER_DIMENSION"].clusterDim, axis) for axis in "xyz"] == [4, 1, 1]
    assert attributes["PROGRAMMATIC_STREAM_SERIALIZATION"].programmaticStreamSerializationAllowed == 1
    assert driver.argument == 1 << 50


@pytest.mark.parametrize(("grid", "fits"), [([8, 2], True), ([17], False)])
def test_a_cooperative_grid_is_launched_only_where_all_of_it_fits(driver, package, grid, fits):
    trace = Trace()
    fill(package, 0, grid, 1024, cooperative=True).write(trace, trace.parameter(), 0)
    bound = trace.compile("fill")()
    bound[0](bound, SIDE_STREAM)
    assert attributes_of(driver.last)["COOPERATIVE"].cooperative == 1

    with contextlib.nullcontext() if fits else pytest.raises(Unfit, match="no room for all blocks of fill"):
        bound[0](bound, GREEN_STREAM)
    assert [stream for _, stream in driver.launches] == [SIDE_STREAM, GREEN_STREAM][: 1 + fits]


def encoder(arch, rows, layout):
    """Gives encode(address, rows). `layout` is a function of the rows."""
    trace = Trace()
    trace.write("return {}", TensorMap(arch, 2, *layout(trace.number(rows)), 128).write(trace, trace.parameter()))
    code = trace.compile("map")
    return lambda address, rows=rows: (bound := code(rows))[0](bound, address)


def test_a_tensor_map_is_encoded_innermost_first_into_aligned_memory_once_for_each_address_and_size(driver):
    encode = encoder(90, 5, lambda rows: ([3, rows, 64], [1 << 32, 72], [2, 1, 64]))
    assert {encode(*call) for call in [(160, 5), (320, 5), (160, 6), (160, 5)]} == {b"\xff" * 128}
    assert [(to % 128, address, shape[1]) for to, _, address, shape, *_ in driver.maps] == [
        (0, 160, 5),
        (0, 320, 5),
        (0, 160, 6),
    ]
    assert driver.maps[0][1:] == (1, 160, [64, 5, 3], [144, 1 << 33], [64, 1, 2], [1] * 3, (0, 3, 3, 0))
    with pytest.raises(RuntimeError, match="encoding a tensor map failed with CUDA_ERROR_INVALID_VALUE"):
        encode(162)


def test_the_constants_of_a_tensor_map_are_the_drivers():
    kinds = {size: getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * size}") for size in (1, 2, 4)}
    swizzles = {
        n: getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{f'{n}B' if n else 'NONE'}") for n in SWIZZLES
    }
    assert (kinds, swizzles) == (ELEMENTS, SWIZZLES)
    assert cu.CUtensorMapL2promotion(L2_PROMOTION_256B).name.endswith("256B")


@pytest.mark.parametrize(
    ("arch", "rows", "overlapping", "cleared"),
    [(90, 8, 1, 0), (100, 1023, 1, 1), (120, 8, 1, 1), (100, 1024, 1, 0), (103, 1000, 1000, 1)],
)
def test_blackwells_map_of_a_small_tensor_has_bit_85_cleared(driver, arch, rows, overlapping, cleared):
    encode = encoder(arch, rows, lambda rows: ([overlapping, rows, 64], [64, 64], [1, 8, 64]))
    assert int.from_bytes(encode(16), "little") == 2**1024 - 1 - (cleared << 85)
