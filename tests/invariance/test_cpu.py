"""batch_invariant=True on CPU tensors."""

import functools
import importlib
from pathlib import Path

import pytest
import torch

from autotune.measure import gate
from autotune.ops.problem import problem
from autotune.runtime.dispatch import Dispatcher
from autotune.runtime.selection import Catalog
from tests.invariance.cases import OPS, cancelling_inputs, changed_decodes, changed_products, shape_of

SHAPES = {
    "qkv_a_gemm": {"m": 6, "n": 72, "k": 2050},
    "fp8_block_gemm": {"m": 6, "n": 72, "k": 2048},
    "mla_gen_pre": {"heads": 2, "tokens": 6, "k": 1024, "n": 128},
    "mla_gen_post": {"heads": 2, "tokens": 6},
    "mla_decode": {"heads": 2, "q_len": 3, "batch": 5, "kv_len": 700, "page_size": 16},
}


@functools.cache
def public(op):
    module = importlib.import_module(f"autotune.runtime.{op}.function")
    return module.define(Dispatcher(module.SIGNATURE, Catalog({}, {}), Path()))


def invariant(op):
    return functools.partial(public(op), batch_invariant=True)


@pytest.mark.parametrize("op", OPS[:-1])
def test_a_row_of_a_product_keeps_its_bits_even_after_plain_calls_of_the_same_layouts(op):
    check = functools.partial(changed_products, op=op, shape=shape_of(op, **SHAPES[op]), device="cpu", sizes=[2, 7, 70])
    check(public(op))
    assert check(invariant(op)) == []


@pytest.mark.parametrize("kv_dtype", ["bf16", "fp8"])
def test_a_sequence_keeps_its_bits_even_after_plain_calls_of_the_same_layouts(kv_dtype):
    shape = shape_of("mla_decode", **SHAPES["mla_decode"], kv_dtype=kv_dtype)
    check = functools.partial(changed_decodes, shape=shape, device="cpu", lengths=[0, 2, 37, 130, 600], sizes=[5])
    check(public("mla_decode"))
    assert check(invariant("mla_decode")) == []


@pytest.mark.parametrize(("op", "options"), [*((op, {}) for op in OPS), ("mla_decode", {"causal": False})])
def test_the_result_passes_the_gate(op, options):
    shape, case = shape_of(op, **SHAPES[op]), problem(op)
    inputs = {**case.inputs(shape, "cpu"), **options}
    gate.verify(case, invariant(op), shape, "cpu", gaps=True, question=gate.Question(inputs, case.expected(inputs)))


@pytest.mark.parametrize("op", OPS)
def test_torch_compile_passes_the_flag_on(op):
    shape, function = shape_of(op, **SHAPES[op]), public(op)
    inputs = (problem(op).inputs if op == "mla_decode" else functools.partial(cancelling_inputs, op))(shape, "cpu")

    def call():
        return function(**inputs, batch_invariant=True)

    torch.testing.assert_close(torch.compile(call, fullgraph=True, backend="eager")(), call(), rtol=0, atol=0)
