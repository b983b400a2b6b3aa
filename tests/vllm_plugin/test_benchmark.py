"""benchmarks/vllm_serving.py, whose trial runs the same code on the CPU."""

import json

import pytest

from benchmarks import vllm_serving
from benchmarks.serving.comparison import TINY_MLPS, table
from benchmarks.serving.workloads import TRIAL, VARIANTS, Sizes, engine_settings, model_config
from tests.vllm_plugin.judging import ERRORS


@pytest.fixture
def trial(package, device, tmp_path):
    if device == "cuda":
        pytest.skip("on a GPU, run the benchmark itself")

    def run(*arguments):
        status = vllm_serving.main([str(package), str(tmp_path), "--trial", *arguments])
        return status, json.loads((tmp_path / "results.json").read_text()), (tmp_path / "report.txt").read_text()

    return run


@pytest.mark.parametrize(
    "variant", [pytest.param(name, marks=[pytest.mark.slow] * (name != "bf16")) for name in VARIANTS]
)
def test_a_trial_measures_everything_on_both_engines(trial, variant):
    status, results, report = trial(variant, "--limit", "400")

    assert (status, results["failures"]) == (0, []) and "not measured" not in report
    assert (TINY_MLPS in report) == (variant != "whole")
    for name, engine in results["variants"][variant].items():
        assert (engine["started"]["backends"] == ["TILEFIT_MLA"]) == (name == "ours")
        assert engine["trace 3 4"]["tokens"] == sum(request.answer for request in TRIAL.trace(4, 0))
        assert 0 < engine["error"] < ERRORS["fp8 weights" if variant == "fp8" else "bf16"]


@pytest.mark.slow
def test_an_engine_that_cannot_start_leaves_the_others_figures(trial):
    status, results, report = trial("--stock", "NO_SUCH_BACKEND")

    assert (status, results["failures"]) == (1, ["bf16 stock start"])
    assert results["variants"]["bf16"]["ours"]["prefill 12"] > 0 and "not measured" in report


@pytest.mark.slow
def test_an_engine_is_stopped_at_its_time_limit(trial):
    status, results, _ = trial("--limit", "0")

    assert (status, results["failures"]) == (1, ["bf16 ours answers", "bf16 stock answers"])


def test_a_trace_is_seeded_and_spans_its_ranges():
    trace = Sizes().trace(256, 0)
    prompts, answers = zip(*trace, strict=True)

    assert trace == Sizes().trace(256, 0) != Sizes().trace(256, 1)
    assert 200 <= min(prompts) < 210 and 7800 < max(prompts) <= 8000
    assert 50 <= min(answers) < 52 and 490 < max(answers) <= 500


@pytest.mark.parametrize("name", [name for name, variant in VARIANTS.items() if not variant.is_whole])
def test_two_engines_caches_leave_an_h100_room_for_the_rest(name):
    config = model_config(VARIANTS[name], 61, is_trial=False)

    settings = engine_settings(VARIANTS[name], config, Sizes(), shares_card=True)

    assert 2 * settings["kv_cache_memory_bytes"] < 58 * 2**30


def test_each_ratio_stands_beside_its_target():
    stock = {"decode 1 8192": 6.0, "decode 8 8192": 6.0, "error": 0.02, "started": {"seconds": 80, "cache": 1000}}
    ours = {"decode 1 8192": 4.0, "decode 8 8192": 5.0, "error": 0.023, "started": {"seconds": 81, "cache": 995}}

    lines = [" ".join(line.split()) for line in table("bf16", Sizes(), stock, ours).splitlines()]

    assert lines[1:4] == [
        "decode of 1 at length 8192, ms 6.000 4.000 1.500 >= 1.43 met",
        "decode of 8 at length 8192, ms 6.000 5.000 1.200 >= 1.33 MISSED",
        "decode of 32 at length 4096, ms - - not measured",
    ]
    assert [line.split()[-4:] for line in lines[-4:-1]] == [
        ["1.150", "<=", "1.10", "MISSED"], ["0.995", ">=", "0.99", "met"], ["0.988", ">=", "1.00", "MISSED"],
    ]  # fmt: skip
