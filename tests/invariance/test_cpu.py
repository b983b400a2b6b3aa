"""batch_invariant=True on CPU tensors."""

import functools

import pytest

from autotune.measure import gate
from autotune.ops.problem import problem
from tests.invariance.cases import OPS, changed_decodes, changed_products, shape_of
from tests.packages import untuned_package

SHAPES = {
    "qkv_a_gemm": {"m": 6, "n": 72, "k": 2050},
    "fp8_block_gemm": {"m": 6, "n": 72, "k": 2048},
    "mla_gen_pre": {"heads": 2, "tokens": 6, "k": 1024, "n": 128},
    "mla_gen_post": {"heads": 2, "tokens": 6},
    "mla_decode": {"heads": 2, "q_len": 3, "batch": 5, "kv_len": 700, "page_size": 16},
}


@pytest.fixture(scope="module")
def kernels(builder):
    return untuned_package(builder, OPS)


def invariant(kernels, op):
    return functools.partial(getattr(kernels, op), batch_invariant=True)


@pytest.mark.parametrize("op", OPS[:-1])
def test_a_row_of_a_product_keeps_its_bits_even_after_plain_calls_of_the_same_layouts(kernels, op):
    check = functools.partial(changed_products, op=op, shape=shape_of(op, **SHAPES[op]), device="cpu", sizes=[2, 7, 70])
    check(getattr(kernels, op))
    assert check(invariant(kernels, op)) == []


@pytest.mark.parametrize("kv_dtype", ["bf16", "fp8"])
def test_a_sequence_keeps_its_bits_even_after_plain_calls_of_the_same_layouts(kernels, kv_dtype):
    shape = shape_of("mla_decode", **SHAPES["mla_decode"], kv_dtype=kv_dtype)
    check = functools.partial(changed_decodes, shape=shape, device="cpu", lengths=[0, 2, 37, 130, 600], sizes=[5])
    check(kernels.mla_decode)
    assert check(invariant(kernels, "mla_decode")) == []


@pytest.mark.parametrize(("op", "options"), [*((op, {}) for op in OPS), ("mla_decode", {"causal": False})])
def test_the_result_passes_the_gate(kernels, op, options):
    shape, case = shape_of(op, **SHAPES[op]), problem(op)
    inputs = {**case.inputs(shape, "cpu"), **options}
    gate.verify(
        case, invariant(kernels, op), shape, "cpu", gaps=True, question=gate.Question(inputs, case.expected(inputs))
    )
