"""Dispatch over the built-in variants' real launch plans. Nothing is compiled or launched."""

import math
import random
import warnings
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from autotune.runtime.function import scratch_bytes
from autotune.runtime.plans import load_plan
from autotune.runtime.selection import Gpu, UntunedWarning
from autotune.spaces.space import load_space
from autotune.tables.catalog import Listing
from autotune.tables.store import Results
from tests.plans import dispatcher_for
from tests.samples import A100, H100, OP, row, shape, write_results, write_space

KEYS = [(2112, 7168), (576, 2048), (1000, 1001)]
CARDS = [H100, A100, H100._replace(name="H200"), Gpu("H100 PCIe", 90, 114, 232448), Gpu("L4", 89, 58, 101376)]


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    """Tables in which any feasible candidate may have won any row. The top row is a small one, so calls overshoot."""
    space, made = load_space(OP), []
    points = [(gpu, n, k, m) for gpu in (H100, A100) for n, k in KEYS for m in (4, 16, 64)]
    feasible = {point: space.feasible(shape(point[3], *point[1:3]), point[0]) for point in points}
    for seed in range(6):
        folder, pick, rows = tmp_path_factory.mktemp("package"), random.Random(seed).choice, {H100: [], A100: []}
        for (gpu, n, k, m), candidates in feasible.items():
            variant = pick(sorted({candidate.variant for candidate in candidates}))
            rows[gpu].append(row(m, variant, pick([c for c in candidates if c.variant == variant]).config, n=n, k=k))
        for gpu in rows:
            write_results(folder, rows[gpu], gpu)
        listing = Listing(space, Results(folder).tables(OP), [89])
        made.append((listing, dispatcher_for(listing, folder)))
    return made


@st.composite
def calls(draw):
    m = draw(st.integers(1, 80) | st.integers(7, 24).map(lambda power: 2**power + 1))
    n, k = draw(st.sampled_from(KEYS) | st.sampled_from(KEYS) | st.tuples(st.integers(1, 9999), st.integers(1, 9999)))
    strides = [width + draw(st.sampled_from([0, 0, 0, 8, 4096, 2**32, 1])) for width in (k, k, n)]
    aligned = draw(st.sampled_from([True, True, False])) and all(size % 8 == 0 for size in (n, k, *strides))
    call = OP.signature.dense_call(**shape(m, n, k, draw(st.sampled_from(["bf16", "fp16"]))))
    strided = dict(zip(("x_stride", "weight_stride", "out_stride"), strides, strict=True))
    return call._replace(**strided, aligned=aligned, static_weight=draw(st.booleans()))


@settings(deadline=None, max_examples=600)
@given(index=st.integers(0, 5), call=calls(), gpu=st.sampled_from(CARDS))
def test_the_chosen_kernel_is_valid_for_the_call(packages, index, call, gpu):
    listing, dispatcher = packages[index]
    folder = dispatcher.choose(call, gpu)
    candidate, form, arch = listing.orders[str(folder.relative_to(dispatcher.kernels))]
    assert (form, arch) == ({"dtype": call.dtype}, gpu.arch)
    assert call.aligned or candidate.variant == "unaligned"
    values = call._asdict() | candidate.config | {f"gpu.{name}": value for name, value in gpu._asdict().items()}
    assert not [
        name for name, rule in listing.space.variants[candidate.variant].constraints.items() if not rule(values)
    ]

    def launch(entry, grid, threads, shared, chained):
        assert all(0 < size <= limit for size, limit in zip(grid, (2**31 - 1, 65535, 65535), strict=False))
        assert 0 < threads <= 1024 and shared <= gpu.shared_bytes_per_block
        assert gpu.arch >= 90 or not chained
        return lambda *_: None

    def scratch(sizes, dtype):
        taken.append(math.prod(sizes) * {"fp32": 4, "int32": 4, "bf16": 2, "fp16": 2}[dtype])
        return tensor

    taken, tensor = [], torch.empty(0)
    device = SimpleNamespace(launch=launch, scratch=scratch, tensor_map=lambda **_: id, vendor=lambda *_: None)
    load_plan(folder).bind(call, gpu, device)(tensor, tensor, tensor)
    assert sum(taken) <= dispatcher.scratch_bytes(shape(call.m, call.n, call.k, call.dtype))


@settings(deadline=None, max_examples=200)
@given(index=st.integers(0, 5), call=calls(), gpu=st.sampled_from(CARDS))
def test_show_names_the_kernel_that_the_package_runs(packages, index, call, gpu):
    (listing, dispatcher), at = packages[index], shape(call.m, call.n, call.k, call.dtype)
    assert dispatcher.choose(OP.signature.dense_call(**at), gpu) == dispatcher.kernels / listing.choose(at, gpu).kernel


@pytest.fixture
def tiny(tmp_path):
    results = Results(write_results(tmp_path, [row(8, "tiny", {"tile": 16}), row(64)]))
    return dispatcher_for(Listing(load_space(OP, [write_space(tmp_path)]), results.tables(OP)), tmp_path)


def test_an_untuned_key_warns_once_whatever_the_batch(tiny):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for m, k in [(1, 7168), (1, 64), (2, 64), (999, 64), (1, 128)]:
            tiny.choose(OP.signature.dense_call(**shape(m, k=k)), H100)
    assert [warning.category for warning in caught] == [UntunedWarning] * 2


def test_scratch_is_that_of_the_calls_own_row(tiny):
    assert scratch_bytes({OP.name: tiny}, OP.name, {"m": 5, "n": 2112, "k": 7168}) == 4 * 16 * 5 * 2112
    assert scratch_bytes({OP.name: tiny}, OP.name, shape(5, dtype=torch.float16)) == 4 * 16 * 5 * 2112
    assert [scratch_bytes({OP.name: tiny}, OP.name, at) for at in (shape(0), shape(9), shape(5, k=64))] == [0, 0, 0]


def test_scratch_covers_the_row_that_serves_what_its_edge_declines(tmp_path):
    results = Results(write_results(tmp_path, [row(6, edge=True), row(8, "tiny", {"tile": 16})]))
    dispatcher = dispatcher_for(Listing(load_space(OP, [write_space(tmp_path)]), results.tables(OP)), tmp_path)
    assert dispatcher.scratch_bytes(shape(5)) == 4 * 16 * 5 * 2112


@pytest.mark.parametrize(
    ("given_shape", "error", "message"),
    [
        ({"m": 8, "n": 8}, TypeError, "lacks k"),
        (shape(8) | {"batch": 1}, TypeError, "no size named batch"),
        (shape("8"), TypeError, "m must be an int, not str"),
        (shape(8, k=64.0), TypeError, "k must be an int, not float"),
        (shape(8, n=-1), ValueError, "n must not be negative"),
        (shape(8, dtype=torch.float32), ValueError, "dtype must be bf16 or fp16, not torch.float32"),
    ],
)
def test_scratch_bytes_names_a_bad_size(tiny, given_shape, error, message):
    with pytest.raises(error, match=message):
        scratch_bytes({OP.name: tiny}, OP.name, given_shape)
