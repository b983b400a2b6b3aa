"""The calls that the tuner and the benchmark draw, and that benchmark on the scripted GPU."""

import json
import statistics

import pytest

from autotune.cli.options import tuned_operations
from autotune.ops import Use, operation
from autotune.ops.problem import problem, timing_inputs
from autotune.spaces.space import load_space
from autotune.tables.catalog import Listing
from autotune.tables.store import Results
from autotune.workloads.calls import is_worth_timing, result_bytes, to_a_tile
from autotune.workloads.models import presets
from benchmarks import random_calls

OPS = [op.name for op in tuned_operations(None) if op.use is not Use.LAYER]


def calls_of(name, seed=1, count=40):
    op = operation(name)
    return random_calls.drawn_calls(op, [*random_calls.served_shapes(op, sorted(presets()), (8, 1))], count, seed)


@pytest.mark.parametrize("name", OPS)
def test_an_operation_gets_varied_calls_that_it_takes(name):
    op, calls = operation(name), calls_of(name)

    assert len(calls) == 40 and len({op.order(call) for call in calls}) >= 30
    assert all(op.checked_shape(call, "a draw") == call for call in calls)
    assert calls == calls_of(name) != calls_of(name, seed=2)
    assert timing_inputs(problem(name), min(calls, key=op.traffic), "cpu", 0)


@pytest.mark.parametrize("name", OPS)
def test_the_h100s_rows_take_every_call_that_a_server_sends(name):
    """A row's kernel may decline a call that another key or a clamp sends it, which then runs a fallback."""
    op = operation(name)
    listing = Listing(load_space(op), {"h100-sxm": Results.of_tilefit().tables(op)["h100-sxm"]})
    [card], calls = listing.catalog.tables, calls_of(name, count=400)
    calls += [{**call, "k": 1024} for call in calls if name == "topk_indices"]

    assert [warning for call in calls if (warning := listing.choose(call, card).warning)] == []


def test_decode_meets_the_full_bound_each_page_size_and_both_caches():
    seen = {name: {call[name] for call in calls_of("mla_decode")} for name in ("kv_len", "page_size", "kv_dtype")}
    assert 163840 in seen["kv_len"] and seen["page_size"] == {1, 16, 64} and seen["kv_dtype"] == {"bf16", "fp8"}


def test_only_a_top_k_under_the_full_bound_has_short_rows():
    calls = calls_of("topk_indices")
    assert {("lengths" in call, call["kv_len"] == 163840) for call in calls} == {(True, True), (False, False)}


def test_packed_logits_have_a_key_for_each_token():
    assert all(call["kv_len"] >= call["tokens"] for seed in (1, 2) for call in calls_of("indexer_logits", seed))


def test_a_quick_call_with_gigabytes_of_logits_is_not_timed():
    op = operation("paged_indexer_logits")
    few, many = (op.checked_shape(dict(heads=32, q_len=q, batch=8, kv_len=131072), "a test") for q in (4, 1920))
    assert result_bytes(op, many) == 4 * 8 * 1920 * 131072
    assert is_worth_timing(op, few) and not is_worth_timing(op, many)


def test_a_size_rounds_up_to_the_end_of_a_tile():
    assert list(map(to_a_tile, (5, 9, 65, 128, 129, 544, 1200, 16384))) == [5, 16, 72, 128, 144, 576, 1280, 16384]


def test_the_benchmark_lists_the_calls_that_lose_most_first(card, tmp_path, capsys):
    card.script_bench()
    card.write_space([1, 2], vendor=False)
    card.script({1: {"us": 10.0}, 2: {"us": 20.0}})
    card.tune("--model=deepseek-v2-lite", "qkv_a_gemm", "--quick", sizes=())
    card.script({1: {"us": 10.0, "per_m": 0.01}, 2: {"us": 11.0}}, peers={"DeepGEMM": 20.0})
    flags = f"--space={card.space}", f"--results={card.results}", f"--json={tmp_path / 'calls.json'}", "--peers"

    status = random_calls.main(["qkv_a_gemm", "--model=deepseek-v2-lite", "--tp=1", "--count=8", *flags])

    rows = [*map(json.loads, (tmp_path / "calls.json").read_text().splitlines())]
    lines = capsys.readouterr().out.splitlines()
    regrets = {row["shape"]["m"]: row["regret"] for row in rows}
    assert regrets == {m: pytest.approx(max((10 + 0.01 * m) / 11 - 1, 0)) for m in regrets}
    assert status == 1 and f"m={max(regrets)}," in lines[1] and lines[-4].endswith("missed")
    gain = statistics.geometric_mean(20 / row["time_us"] for row in rows)
    assert lines[-2].split() == ["qkv_a_gemm", "DeepGEMM", "8", f"{gain:.2f}"]


@pytest.mark.parametrize("words", ["nope", "--model=nope", "layer_step", "--count=-1", "--json=missing/calls.jsonl"])
def test_bad_input_is_status_2_and_erases_nothing(tmp_path, words):
    (earlier := tmp_path / "calls.jsonl").write_text("kept")

    with pytest.raises(SystemExit, match="2"):
        random_calls.main([f"--json={earlier}", "--model=deepseek-v2-lite", words])

    assert earlier.read_text() == "kept"
