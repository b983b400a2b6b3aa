"""The rows that are tuned for calls of the layer."""

import itertools

import pytest

from autotune.ops import Scope, operation
from autotune.runtime.selection import Row, round_up
from autotune.search.ranges import ROWS, layer_rows, steps
from autotune.workloads.layer import LayerCall, with_heads
from autotune.workloads.models import deploy

V3 = deploy("deepseek-v3")
# The sizes of aiconfigurator's B200 table.
LENGTHS = (1, *(2**power for power in range(2, 15)))
PREFILLS = [
    LayerCall("deepseek-v3", with_heads(V3, heads), batch, q_len, q_len)
    for heads, batch, q_len in itertools.product((16, 32, 64, 128), (2**power for power in range(11)), LENGTHS)
    if batch * q_len <= 131072
]


def call(batch, q_len, kv_len, heads=16):
    return LayerCall("deepseek-v3", with_heads(V3, heads), batch, q_len, kv_len)


def products(call):
    return sorted((sizes["m"], fixed["n"], fixed["k"]) for _, fixed, sizes in steps(call) if "m" in sizes)


def serving(op, shape, rows):
    own = [Row(op.sizes(row), "") for row in rows[op.name] if op.key(row) == op.key(shape)]
    return round_up(own, op.sizes(shape), op.signature.axes).up_to


def test_decode_absorbs_kv_b_and_prefill_expands_every_cached_row():
    assert products(call(4, 1, 512)) == [(4, 2112, 7168), (4, 3072, 1536), (4, 7168, 2048)]
    assert products(call(2, 1000, 3000)) == [
        (2000, 2112, 7168), (2000, 3072, 1536), (2000, 7168, 2048), (6000, 4096, 512),
    ]  # fmt: skip


def test_a_few_calls_get_the_rows_that_they_round_up_to():
    rows = layer_rows([call(1, 1000, 1000)], Scope())

    assert {row["m"] for row in rows["fp8_block_gemm"]} == {1024, 16384}
    assert [(row["q_len"], row["batch"]) for row in rows["mla_prefill"]] == [(1024, 1)]


@pytest.mark.parametrize("quick", [False, True])
def test_hundreds_of_calls_get_few_rows_and_none_lies_above_its_row(quick):
    rows = layer_rows(PREFILLS, Scope(quick))

    assert len(PREFILLS) == 504 and sum(map(len, rows.values())) <= ROWS
    for op, fixed, sizes in (step for one in PREFILLS for step in steps(one)):
        shape = {**fixed, **sizes}
        row, top = serving(op, shape, rows), serving(op, shape, {op.name: op.usual_shapes(fixed, Scope(quick))})
        axis = op.signature.axes[0]
        assert row[axis] >= top[axis], (op.name, shape)


def test_thinning_keeps_a_row_for_few_tokens_of_every_projection():
    rows = layer_rows(PREFILLS, Scope())["fp8_block_gemm"]

    keys = {(row["n"], row["k"]) for row in rows}
    assert len(keys) == 13 and {(row["n"], row["k"]) for row in rows if row["m"] <= 128} == keys


def test_decode_over_a_context_keeps_its_rows_however_many_others_there_are():
    rows = layer_rows([*PREFILLS, call(8, 1, 8192)], Scope())

    own = {"heads": 16, "q_len": 1, "batch": 8, "kv_len": 8192, "page_size": 64, "dtype": "bf16", "kv_dtype": "bf16"}
    assert serving(operation("mla_decode"), own, rows) == {"rows": 16, "batch": 8, "kv_len": 8192}
