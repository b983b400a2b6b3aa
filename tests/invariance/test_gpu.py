"""batch_invariant=True on a GPU, in a package that also holds DeepSeek-V3's tuned rows."""

import functools

import pytest
import torch

from autotune.emit.cached import cached_package, import_package
from autotune.emit.package import visible_archs
from autotune.measure import gate
from autotune.measure.pinned import pinned
from autotune.ops.problem import problem
from autotune.paths import SHIPPED_RESULTS
from autotune.runtime.launcher import describe_gpu
from autotune.tables.catalog import Listing
from autotune.tables.narrowing import narrowed
from autotune.tables.store import Results
from autotune.workloads.models import deploy
from tests.covering import space_of
from tests.invariance.cases import OPS, changed_decodes, changed_products, shape_of
from tests.samples import A100

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:.*(is not tuned|runs a fallback|uses the table)")]
UNTUNED_IS_FINE = pytest.mark.filterwarnings("ignore:.*(is not tuned|runs a fallback|uses the table)")

ROWS = 12
SIZES = [2, 8, 9, 16, 17, 32, 33, 48, 49, 64, 65, 73, 128, 129, 257, 1000]  # at least one for each kernel of a series
QKV_A = {"m": ROWS, "n": 2112, "k": 7168}
PRODUCTS = [
    ("qkv_a_gemm", QKV_A),
    ("qkv_a_gemm", {"m": ROWS, "n": 7168, "k": 2048, "dtype": "fp16"}),
    ("qkv_a_gemm", {"m": ROWS, "n": 200, "k": 1096}),
    ("qkv_a_gemm", {"m": ROWS, "n": 99, "k": 1002}),
    ("fp8_block_gemm", QKV_A),
    ("fp8_block_gemm", {"m": ROWS, "n": 3072, "k": 1536, "x_dtype": "fp8"}),
    ("fp8_block_gemm", {"m": ROWS, "n": 7168, "k": 2048, "dtype": "fp16"}),
    ("fp8_block_gemm", {"m": ROWS, "n": 208, "k": 1104}),
    ("fp8_block_gemm", {"m": ROWS, "n": 99, "k": 1002}),
    ("mla_gen_pre", {"tokens": ROWS, "heads": 16}),
    ("mla_gen_pre", {"tokens": ROWS, "heads": 5, "k": 192, "dtype": "fp16"}),
    ("mla_gen_post", {"tokens": ROWS, "heads": 16}),
    ("mla_gen_post", {"tokens": ROWS, "heads": 5, "n": 256, "dtype": "fp16"}),
    ("mla_gen_post", {"tokens": ROWS, "heads": 3, "n": 100}),
]
# With 64 keys a part, these lie on both sides of each number of parts at which the merge groups them anew.
LENGTHS = [0, 2, 64, 65, 448, 500, 570, 640, 960, 1020, 1100, 1980, 2048, 2049, 5000]
DECODE = {"heads": 16, "q_len": 3, "batch": len(LENGTHS), "kv_len": 16384}
DECODES = [
    DECODE,
    DECODE | {"kv_dtype": "fp8"},
    DECODE | {"heads": 2, "q_len": 9, "page_size": 16, "dtype": "fp16"},
    DECODE | {"heads": 20, "q_len": 2, "dtype": "fp16", "kv_dtype": "fp8"},
    DECODE | {"heads": 128, "q_len": 2},
]


@pytest.fixture(scope="module")
def kernels(builder):
    listings, model = [], [deploy("deepseek-v3", 8)]
    for space in map(space_of, (*OPS, "sparse_mla", "paged_indexer_logits")):
        tuned = Results(SHIPPED_RESULTS).tables(space.op) if space.op.name in ("qkv_a_gemm", "mla_decode") else {}
        tables = {slug: narrowed(space.op, table, model) for slug, table in tuned.items()}
        listings.append(Listing(space, tables, visible_archs()))
    return import_package(cached_package(listings, builder, print))


def invariant(kernels, op):
    return functools.partial(getattr(kernels, op), batch_invariant=True)


@pytest.mark.parametrize(("op", "given"), PRODUCTS, ids=str)
def test_a_row_of_a_product_is_right_and_keeps_its_bits(kernels, op, given):
    shape, function = shape_of(op, **given), invariant(kernels, op)
    for size in (1, 17, 32, 100, 300):
        gate.verify(problem(op), function, {**shape, "m" if "m" in shape else "tokens": size}, "cuda")
    assert changed_products(function, op, shape, "cuda", SIZES) == []


@pytest.mark.parametrize("given", DECODES, ids=str)
def test_a_sequence_is_right_and_keeps_its_bits(kernels, given):
    shape, function = shape_of("mla_decode", **given), invariant(kernels, "mla_decode")
    for sizes in ({"q_len": 1}, {"batch": 131}):
        gate.verify(problem("mla_decode"), function, {**shape, **sizes}, "cuda", gaps=True)
    assert changed_decodes(function, shape, "cuda", LENGTHS, [2, len(LENGTHS), 131]) == []


def test_a_sequence_with_too_many_rows_for_one_launch_is_right(kernels):
    shape = shape_of("mla_decode", heads=53, q_len=40, batch=2, kv_len=4096)
    gate.verify(problem("mla_decode"), invariant(kernels, "mla_decode"), shape, "cuda")


@pytest.mark.parametrize(
    "given", [{"heads": 16}, {"heads": 128, "kv_dtype": "fp8"}, {"heads": 20, "k": 100, "dtype": "fp16"}], ids=str
)
def test_a_token_that_attends_to_a_list_is_right_and_keeps_its_bits(builder, kernels, given):
    shape, case = shape_of("sparse_mla", tokens=ROWS, **given), problem("sparse_mla")
    inputs = case.inputs(shape, "cuda")
    for function in (invariant(kernels, "sparse_mla"), *before_hopper(builder, "sparse_mla", shape)):
        gate.verify(case, function, shape, "cuda")
        together = function(**inputs)[0]
        for size in (1, 5, 300) if isinstance(function, functools.partial) else (1, 5):  # a lone kernel has no pieces
            rows = torch.randint(ROWS, (size,), device="cuda")
            picked = {name: inputs[name][rows] for name in ("q", "indices")}
            assert gate.same_bits(function(**inputs | picked)[0], together[rows])


@pytest.mark.parametrize("given", [{"heads": 64}, {"heads": 32, "page_size": 1}, {"heads": 70}], ids=str)
def test_the_invariant_logits_are_right(kernels, given):
    shape = shape_of("paged_indexer_logits", batch=5, q_len=3, kv_len=3000, **given)
    gate.verify(problem("paged_indexer_logits"), invariant(kernels, "paged_indexer_logits"), shape, "cuda")


@UNTUNED_IS_FINE
def test_the_same_checks_see_bits_change_without_the_flag(kernels):
    assert changed_products(kernels.qkv_a_gemm, "qkv_a_gemm", shape_of("qkv_a_gemm", **QKV_A), "cuda", SIZES)
    assert changed_decodes(kernels.mla_decode, shape_of("mla_decode", **DECODE), "cuda", LENGTHS, [len(LENGTHS)])


def before_hopper(builder, op, shape):
    """Each kernel that an A100 would get, built for this card."""
    space = space_of(op)
    listed = [kernel for series in space.invariant_for(space.op.form(shape), A100.arch) for _, kernel in series.kernels]
    builds = [builder.build(space, kernel, shape, describe_gpu(0).arch) for kernel in listed]
    return [pinned(op, build.result().folder, dirty_scratch=True) for build in builds]


@pytest.mark.parametrize("op", ["qkv_a_gemm", "fp8_block_gemm"])
def test_the_portable_products_keep_a_rows_bits(builder, op):
    shape = shape_of(op, **QKV_A)
    for function in before_hopper(builder, op, shape):
        assert changed_products(function, op, shape, "cuda", SIZES) == []


def test_the_portable_decodes_keep_a_sequences_bits(builder):
    shape = shape_of("mla_decode", **DECODE | {"heads": 11})
    for function in before_hopper(builder, "mla_decode", shape):
        gate.verify(problem("mla_decode"), function, shape, "cuda")
        assert changed_decodes(function, shape, "cuda", LENGTHS, [2, len(LENGTHS)]) == []
