"""The shipped tables hold every row that `tune` plans for a preset."""

import pytest

from autotune.ops import operation
from autotune.ops.layer_step import asks_for_switch
from autotune.ops.mla_decode.lengths import UNBOUNDED
from autotune.paths import SHIPPED_RESULTS
from autotune.tables.store import Results
from autotune.workloads.models import presets, read_model

WHOLE_ON_ONE_GPU = ("glm-4.7-flash", "deepseek-v2-lite", "qwen4-exp")
ON_THE_H200 = ("deepseek-v3", "deepseek-v3.2", "qwen4-exp")
JOINT_OF_V3_2 = 11264, 1536  # the H200 has rows for its two parts, and runs those


def lacking(op, card, planned):
    rows = {op.order(row.shape) for row in Results(SHIPPED_RESULTS).tables(op)[card].rows if not row.edge}
    return {op.order(job["shape"]) for job in planned if job["op"] == op.name} - rows


@pytest.mark.parametrize(
    ("card", "model"), [*(("h100-sxm", name) for name in sorted(presets())), *(("h200", name) for name in ON_THE_H200)]
)
def test_a_card_has_a_row_for_each_shape_of_its_presets(cli, card, model):
    tp = 1 if model in WHOLE_ON_ONE_GPU else 8
    planned = cli("tune", f"--model={model}", f"--tp={tp}", "--dry-run", "--json").json()
    names = {job["op"] for job in planned}

    assert names
    for op in map(operation, names):
        rows = Results(SHIPPED_RESULTS).tables(op)[card].rows
        unjoined = {JOINT_OF_V3_2} if (card, model, op.name) == ("h200", "deepseek-v3.2", "fp8_block_gemm") else set()
        assert {shape[:2] for shape in lacking(op, card, planned)} == unjoined
        assert op.name != "qkv_a_gemm" or all(row.edges_measured for row in rows if not row.edge)


def is_a_tight_step(shape):
    return not asks_for_switch(shape) and shape["kv_len"] < UNBOUNDED


@pytest.mark.parametrize("model", sorted(presets()))
def test_the_h100_has_each_operations_rows_for_both_caches_and_up_to_four_tokens(cli, model):
    sizes = [f"--tp={tp}" for tp in (8, 1) if not read_model(model).num_attention_heads % tp]
    caches = [f"--kv-dtype={cache}" for cache in ("bf16", "fp8" if read_model(model).is_mla else "int8")]
    tokens = [f"--q-len={q_len}" for q_len in range(1, 5)]
    planned = cli("tune", f"--model={model}", *sizes, *caches, *tokens, "--dry-run", "--json").json()
    # The layer's row for any length also takes the tight bounds.
    planned = [job for job in planned if job["op"] != "layer_step" or not is_a_tight_step(job["shape"])]

    for op in map(operation, {job["op"] for job in planned}):
        assert lacking(op, "h100-sxm", planned) == set()


@pytest.mark.parametrize("tp", [8, 1])
@pytest.mark.parametrize("model", ["deepseek-v3.2", "kimi-k2", "glm-5"])
def test_the_h100_has_rows_and_edges_for_each_fp8_projection(cli, model, tp):
    op = operation("fp8_block_gemm")
    planned = cli("tune", op.name, f"--model={model}", f"--tp={tp}", "--weights=fp8", "--dry-run", "--json").json()
    rows = Results(SHIPPED_RESULTS).tables(op)["h100-sxm"].rows

    assert planned
    assert {op.order(job["shape"]) for job in planned} <= {op.order(row.shape) for row in rows if row.edges_measured}
