"""`tilefit bench` on the layer, with a scripted GPU, and its --export."""

import importlib

import pytest

from autotune.bench import session
from autotune.tables.catalog import package_listings
from tests.samples import B200_TABLE, assert_refused

TABLE = f"--workload={B200_TABLE}"


@pytest.fixture
def card(card, monkeypatch):
    """The package is real, but has no cubins, because the layer's fallbacks are many and slow to compile."""
    command = importlib.import_module("autotune.cli.bench")
    monkeypatch.setattr(command, "package_listings", lambda parts, archs, builder: package_listings(parts, [], builder))
    card.script_bench()
    card.results.mkdir()
    return card


def exported(folder):
    [path] = folder.glob("data/fake_card/mla/*/*/mla_context_module_perf.csv")
    return [line.split(",", 10)[-1] for line in path.read_text().splitlines()[1:]]


def test_each_row_is_timed_and_exported_and_one_too_large_is_listed(card, tmp_path):
    card.script({}, layer={"us": 100.0, "per_token": 0.5}, most_m=2000)

    outcome = card.run("bench", TABLE, "--json", "--export", tmp_path / "out", "--export-backend=sglang")

    report = outcome.json()
    assert outcome.status == 0 and all(entry["has_layer"] for entry in card.log("layer"))
    assert not any(entry["has_sparse"] for entry in card.log("layer"))
    assert [row["time_us"] for row in report["rows"]] == [100.5, 164.0, 612.0]
    assert [(row["shape"]["q_len"], "does not fit" in row["reason"]) for row in report["skipped"]] == [(16384, True)]
    assert exported(tmp_path / "out") == ["16,1,1024,1,0,0.612", "64,4,32,1,0,0.164", "128,1,1,1,0,0.1005"]
    assert all("/mla/sglang/" in file for file in report["export"]["files"])


def test_a_wrong_row_and_a_crash_cost_only_themselves(card):
    card.script({}, layer={"wrong": [1], "crash": [128]})

    outcome = card.run("bench", TABLE)

    assert outcome.status == 1
    assert "the layer at 2 shapes" in outcome.stdout
    assert outcome.stdout.count("Failed: layer at") == 2


def test_a_model_is_timed_in_prefill_and_decode_as_it_is_deployed(card):
    flags = "--model=deepseek-v3", "--tp=8", "--weights=bf16", "--kv-dtype=fp8", "--q-len=2"

    shapes = [row["shape"] for row in card.run("bench", "layer", "--json", *flags).json()["rows"]]

    assert {(s["heads"], s["weights"], s["kv_dtype"]) for s in shapes} == {(16, "bf16", "fp8")}
    assert [s["q_len"] for s in shapes] == [1024, 4096, 2, 2, 2, 2]


def test_a_sparse_model_gets_a_package_that_serves_it_and_a_baseline_and_a_floor(card):
    flags = "--model=deepseek-v3.2", "--model=glm-5", "--tp=8", "--kv-dtype=fp8", "--shape=batch=8,q_len=2,kv_len=9000"

    rows = card.run("bench", "layer", "--json", *flags).json()["rows"]

    assert [(row["shape"]["heads"], row["shape"]["weights"]) for row in rows] == [(16, "fp8"), (8, "bf16")]
    assert {(row["floor_us"], row["baseline_us"], row["speedup"]) for row in rows} == {(25, 700, 7)}
    assert [entry["has_sparse"] for entry in card.log("layer")] == [True, True]
    assert [entry["fuses_sparse"] for entry in card.log("layer")] == [True, True]


def test_a_workload_may_mix_dense_and_sparse_layers(card, tmp_path):
    (path := tmp_path / "layers.csv").write_text("op,model,kv_len\nlayer,deepseek-v3,4096\nlayer,glm-5,4096\n")

    header, dense, sparse = (line.split() for line in card.run("bench", "--workload", path).stdout.splitlines()[:3])

    assert header[-7:-2] == ["us", "chained", "baseline", "speed-up", "floor"]
    assert dense[-5:-2] == ["-", "-", "-"]
    assert [*map(float, sparse[-5:-2])] == [700, 7, 25]


def test_tune_refuses_a_sparse_layer_and_names_the_command_for_its_model(card):
    assert_refused(card.run("tune", "layer", "--model=glm-5"), "Run `tilefit tune --model glm-5`")


def test_an_interrupted_run_exports_what_it_has(card, tmp_path, monkeypatch):
    def run_layer(worker, call, package):
        if card.log("layer"):
            raise KeyboardInterrupt
        return real(worker, call, package)

    real = session.run_layer
    monkeypatch.setattr(session, "run_layer", run_layer)

    assert card.run("bench", TABLE, "--export", tmp_path / "out").status == 130
    assert exported(tmp_path / "out") == ["128,1,1,1,0,0.1"]


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["layer"], "the layer needs a model"),
        ([TABLE, f"--export={B200_TABLE}/out"], "Give --export a folder"),
        ([TABLE, "--export-backend=tilefit"], "unknown --export-backend"),
        (["layer_step", "--model=kimi-k2"], "layer_step is a table, and no function"),
        (["mla_decode", TABLE], "has no row of mla_decode"),
    ],
)
def test_bad_input_is_refused_before_the_gpu_starts(card, arguments, phrase):
    assert_refused(card.run("bench", *arguments), phrase)
    assert not card.log("start")
