"""Sparse attention as docs/engine-calls.md calls it."""

import pytest
import torch

from autotune.ops.paged_indexer_logits.problem import inputs_with
from autotune.ops.problem import problem
from autotune.ops.sparse_mla.problem import cache_of
from tests.engines.snippets import H, among_layers, ints
from tests.tensors import require_right

ENDS = ints(2500, 2600, 700, 600)
STARTS = {"decode": None, "prefill": ints(0, 300, 600, 600)}


@pytest.mark.parametrize("q_len", [1, 2])
@pytest.mark.parametrize("as_held", [among_layers, torch.clone], ids=["vllm", "sglang"])
def test_the_indexer_in_decode(run, as_held, q_len):
    shape = {"heads": 64, "q_len": q_len, "batch": 3, "kv_len": 512, "page_size": 64}
    given = inputs_with(shape, "cpu", [300, 65, 0])
    lengths = (given["seq_lens"][:, None] + torch.arange(1 - q_len, 1)).clamp(min=0).int()
    names = run(
        "The indexer in decode", q=given["q"], k_cache=as_held(given["k_cache"].view(-1, 64, 132)), lengths=lengths,
        weights=given["weights"].view(-1, 64), block_table=given["block_table"], max_seq_len=512,
    )  # fmt: skip
    require_right({"out": names["logits"]}, problem("paged_indexer_logits").expected(given))


def test_the_indexer_in_prefill(run):
    indexer = problem("indexer_logits")
    given = indexer.timing_inputs({"heads": 64, "tokens": 4, "kv_len": 200}, "cpu", 0)
    given |= {"starts": ints(0, 0, 130, 130), "ends": ints(129, 130, 199, 200)}
    require_right({"out": run("The indexer in prefill", **given)["logits"]}, indexer.expected(given))


@pytest.mark.parametrize("phase", STARTS)
def test_top_k_as_positions_and_as_cache_slots(run, phase):
    logits, starts = torch.randperm(4 * 2600).view(4, -1).float(), STARTS[phase]
    table, seq_ids = torch.randperm(2 * 64).view(2, 64).int(), ints(1, 1, 0, 0)
    expected = torch.full((6, 2048), -1, dtype=torch.int32)
    for row, end in enumerate(ENDS):
        scores = logits[row, 0 if starts is None else starts[row] : end]
        best = scores.topk(min(len(scores), 2048)).indices.sort().values
        expected[row, : len(best)], expected[4:], logits[row, end:] = best, 7, torch.inf
    given = {"logits": logits, "starts": starts, "ends": ENDS}

    assert torch.equal(run("Top-k as positions", **given, buffer=torch.full_like(expected, 7))["buffer"], expected)

    positions = expected[:4]
    slots = (table[seq_ids[:, None], positions // 64] * 64 + positions % 64).where(positions >= 0, -1)
    assert torch.equal(run("Top-k as cache slots", **given, block_table=table, seq_ids=seq_ids)["slots"], slots)


@pytest.mark.parametrize("kv_dtype", ["bf16", "fp8"])
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_attending_to_the_slots(run, engine, kv_dtype):
    rows = cache_of(torch.randn(40 * 64, 576), {"dtype": "bf16", "kv_dtype": kv_dtype})
    q, slots = torch.randn(3, H, 576).bfloat16(), torch.rand(3, len(rows)).topk(2048).indices.int()
    slots[1, 100:] = slots[2] = -1
    cache = among_layers(rows.unflatten(0, (-1, 64))) if engine == "vllm" else rows.unsqueeze(1)
    names = run("Attending to the slots", q=q, kv_cache=cache, slots=slots, scale=0.1)
    require_right(names, problem("sparse_mla").expected({"q": q, "kv": rows, "indices": slots, "softmax_scale": 0.1}))
