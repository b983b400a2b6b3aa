"""The layer's own table, from `tune` to `check` and `emit`."""

import json
import re
import runpy
import shutil
import sys
import types

import pytest

from autotune.ops.layer_step import OPERATION
from autotune.ops.layer_step.steps import step_shapes
from autotune.paths import SHIPPED_RESULTS
from autotune.runtime.layer.rows import DecodeRow, LayerRows, SwitchRow, rows_on
from autotune.runtime.layer.schedule import Options, Shape, schedule_for
from autotune.tables.narrowing import narrowed
from autotune.tables.store import Results
from autotune.workloads.models import deploy
from tests.fake_gpu.rig import GPU
from tests.layer_tuning.conftest import DECODE, KEY, SWITCH

GAINS = {
    "o:toy.id3": 5,
    "o:toy.id4": 50,
    "decode:toy.id2": 4,
    "attend:toy.id4": 9,
    "q_b:toy.id2": 3,
    "queries:toy.id1": 2,
}

SPECULATIVE = f"--shape=q_len=3,batch=8,kv_len=1024,{KEY}"


def emitted_rows(package, monkeypatch):
    """The package's __init__ is skipped, as that imports torch."""
    monkeypatch.setitem(sys.modules, package.name, types.ModuleType(package.name))
    sys.modules[package.name].__path__ = [str(package)]
    return runpy.run_module(f"{package.name}.table")["LAYER_STEP"][GPU]


def test_each_step_takes_the_one_of_its_best_three_that_suits_the_layer_and_fuses_only_where_that_pays(company):
    company.script(gains=GAINS)
    company.tune("--redo", DECODE)

    assert company.chosen() == {"q_b": 2, "o": 3, "attend": 4}
    [row] = company.rows()
    assert (row["variant"], row["chained_us"], row["baseline_us"]) == ("fused_attend", 83, 101)

    company.script(gains=GAINS | {"o:toy.id1": 4, "attend:toy.id4": 20}, clashes=[["attend:toy.id4", "o:toy.id3"]])
    company.tune("--redo", DECODE)
    assert company.chosen()["o"] == 1


FP8 = f"{SPECULATIVE},weights=fp8"


def test_a_users_projection_gives_way_where_a_fused_step_would_hand_it_e4m3(company):
    company.script(gains=GAINS | {"pre:toy.id3": 4, "post:toy.id2": 2})
    company.tune("--redo", FP8)

    assert company.rows()[0]["variant"] == "fused_pre"
    assert company.chosen() == {"decode": 2, "o": 3, "pre": 3}


@pytest.mark.parametrize(
    ("sizes", "steps", "forms"),
    [
        ({}, [], ["bf16", "bf16"]),
        ({}, ["pre"], ["fp8", "bf16"]),
        ({}, ["pre", "post"], ["fp8", "fp8"]),
        ({"n": 576}, ["pre", "post"], ["bf16", "fp8"]),
    ],
)
def test_a_projection_has_the_form_that_a_fused_step_hands_it(sizes, steps, forms):
    [key] = OPERATION.keys_for(deploy("deepseek-v3", 8))
    shapes = step_shapes({**key, "q_len": 3, "batch": 8, "kv_len": 99, **sizes}, steps)
    assert [shapes[step]["x_dtype"] for step in ("q_b", "o")] == forms


def test_no_row_is_slower_than_the_usual_fusions(company):
    company.write_spaces(usual=["layer_gen_pre", "layer_gen_post"])
    company.script(gains={"pre:toy.id1": 0.3, "post:toy.id1": 0.3})  # neither is enough alone
    company.tune("--redo", SPECULATIVE)
    assert company.chosen() == {"pre": 1, "post": 1}


def test_a_wider_fusion_takes_the_place_of_a_narrower_one(company):
    company.script(gains={"pre:toy.id3": 4, "queries:toy.id2": 6, "post:toy.id2": 2, "attend:toy.id1": 5})
    company.tune("--redo", DECODE)
    assert company.chosen() == {"queries": 2, "attend": 1}


@pytest.mark.parametrize(
    ("step", "gains", "chosen"),
    [
        (DECODE, {"whole:toy.id3": 9}, {"whole": 3}),
        (DECODE, {"whole:toy.id3": 3}, {"attend": 2}),
        (DECODE, {"whole:toy.id3": 9, "whole:toy.id1": -20}, {"attend": 2}),
        (SPECULATIVE, {"whole:toy.id3": 9}, {}),
    ],
    ids=["faster", "slower", "hopeless-at-first", "too-many-tokens"],
)
def test_one_launch_takes_a_row_where_its_best_schedule_beats_the_chain(company, step, gains, chosen):
    company.script(gains={"attend:toy.id2": 4} | gains)
    company.tune("--redo", step)
    assert company.chosen() == chosen


def test_a_gain_that_is_lost_between_other_kernels_wins_no_row(company):
    company.script(gains={"attend:toy.id2": 4}, alone={"attend:toy.id3": 20, "o:toy.id2": 20})
    company.tune("--redo", DECODE)
    assert company.chosen() == {"attend": 2}


@pytest.mark.parametrize(
    ("known", "wrong", "chosen"),
    [("attend", [], {"o": 1, "attend": 4}), ("attend", ["o:toy.id1"], {"o": 3}), ("no_such_step", [], {"o": 3})],
)
def test_another_cards_row_wins_where_its_kernels_pay_only_together(company, known, wrong, chosen):
    gains = {"o:toy.id1": 1, "attend:toy.id4": 20}
    company.script(gains=gains)
    company.tune("--redo", DECODE)
    other = company.card.results / "other-card" / company.table.name
    other.parent.mkdir()
    other.write_text(company.table.read_text().replace(GPU.name, "Other Card").replace('"attend"', f'"{known}"'))
    company.table.unlink()

    company.script(gains=gains | {"o:toy.id3": 5}, clashes=[["o:toy.id3", "attend:toy.id4"]], wrong=wrong)
    company.tune("--redo", DECODE)
    assert company.chosen() == chosen
    raced = {name for race in company.card.log("steps") for one in race["arrangements"] for name in one}
    assert all(":toy." in name for name in raced)  # the shipped row is known too, but these spaces say `only`


def test_a_known_row_with_an_impossible_knob_is_passed_over(company):
    company.script(gains={"attend:toy.id4": 9})
    company.tune("--redo", DECODE)
    table, knobs = json.loads(company.table.read_text()), ("tile_m", "tile_n", "tile_k", "stages", "split", "overlap")
    table["rows"][0]["steps"]["o"] = {"variant": "wgmma", "config": dict.fromkeys(knobs, 0)}
    company.table.write_text(json.dumps(table))

    company.tune("--redo", DECODE)
    assert company.chosen() == {"attend": 4}


def test_a_kernel_that_is_wrong_alone_or_in_the_layer_never_wins(company):
    gains = {"attend:toy.id4": 9, "attend:toy.id3": 7, "attend:toy.id2": 5}
    company.script({4: {"wrong_with": {"value": 128, "batch": 1}}}, gains=gains, wrong=["attend:toy.id3"])
    company.tune("--redo", DECODE)

    assert company.chosen() == {"attend": 2}
    assert not any("attend:toy.id4" in one for race in company.card.log("steps") for one in race["arrangements"])


def test_a_second_run_measures_nothing_and_after_a_change_a_row_holds_against_a_small_gain(company):
    company.script(gains={"attend:toy.id4": 9})
    company.tune(DECODE)
    assert "already tuned" in company.tune(DECODE).stderr
    company.tune(DECODE, "--trials=8")
    assert not company.card.log("steps")

    company.table.write_text(company.table.read_text().replace('"edge":', '"owner": "serving", "edge":'))
    for value, gain, winner in ((1, 11, 4), (2, 15, 2)):
        company.write_spaces(value)
        company.script(gains={"attend:toy.id4": 9, "attend:toy.id2": gain})
        company.tune(DECODE)
        assert company.chosen() == {"attend": winner}
    assert company.rows()[0]["owner"] == "serving"


def test_check_finds_a_row_slower_wrong_stale_or_broken(company):
    def statuses(*more):
        return [row["status"] for row in company.run("check", "--json", *more).json()["rows"]]

    company.script(gains=GAINS)
    company.tune("--redo", DECODE, SWITCH)
    assert statuses() == ["ok", "ok"]

    company.script(gains=GAINS, slowed=10)
    report = company.run("check", "--json").json()
    assert [row["status"] for row in report["rows"]] == ["slower", "ok"]
    assert DECODE in report["retune"]["fake-card"][0]
    company.script({4: {"wrong_with": {"value": 128}}}, gains=GAINS)
    assert statuses() == ["wrong", "ok"]

    company.script(gains=GAINS)
    company.write_spaces(value=1)
    assert statuses("--static") == ["stale", "ok"]
    assert statuses("--update") == ["updated", "ok"]
    assert statuses("--static") == ["ok", "ok"]

    whole = company.table.read_text()
    for good, bad in (('"attend"', '"attention"'), ('"fused_attend"', '"switch"'), ('"steps"', '"lost"')):
        company.table.write_text(whole.replace(good, bad))
        assert statuses("--static") == ["broken", "ok"]


def test_a_new_row_of_an_operation_reopens_the_layers_and_a_broken_one_does_not_stop_the_check(company, cli, tmp_path):
    company.script(gains=GAINS)
    company.tune(DECODE)
    shutil.copytree(company.card.results, tmp_path / "old")
    company.script({1: {"us": 60.0}}, gains=GAINS | {"o:toy.id2": 20})
    assert company.run("tune", "qkv_a_gemm", "--shape=m=16384,n=7168,k=2048").status == 0
    company.tune(DECODE)
    assert company.chosen()["o"] == 2
    assert {race["o"] for race in company.card.log("usual")} == {"toy.id2"}
    assert "new kernels for o" in cli("diff", tmp_path / "old", company.card.results).stdout

    company.card.table.write_text(company.card.table.read_text().replace('"id": 2', '"id": 99'))
    report = company.run("check", "--json").json()
    assert report["counts"] == {"ok": 3, "broken": 1}


def test_the_package_holds_each_row_and_the_kernels_that_it_names(company, tmp_path, monkeypatch):
    company.script(gains=GAINS, absorbs=200)
    company.tune(DECODE, SWITCH)

    assert company.run("emit", "layer_step", f"--out={tmp_path}/out", "--name=with_steps").status == 0

    package = tmp_path / "out" / "with_steps"
    [rows] = emitted_rows(package, monkeypatch)
    assert list(rows.switches) == [(2048, 192), (32768, 192)]
    assert [row.kv_len for row in rows.decode if row.batch == 8] == [1024, 2**31 - 1]
    assert rows.decode[0].kernels.keys() == {"q_b", "o", "attend"}
    assert all((package / "kernels" / kernel / "multiply.cubin").exists() for kernel in rows.decode[0].kernels.values())


def test_a_row_whose_kernel_is_gone_leaves_its_calls_to_the_shipped_row(company, tmp_path, shipped, monkeypatch):
    company.script(gains=GAINS)
    company.tune("--redo", DECODE, SWITCH)
    shutil.copytree(company.card.results, shipped)
    company.table.write_text(company.table.read_text().replace('"toy"', '"retired"'))

    outcome = company.run("emit", "layer_step", f"--out={tmp_path}/out", "--name=with_a_gap")

    assert outcome.status == 0 and "the kernels of 1 of 2 rows of fake-card/layer_step are gone" in outcome.stderr
    own, beneath = emitted_rows(tmp_path / "out" / "with_a_gap", monkeypatch)
    assert (own.is_own, own.decode, beneath.is_own) == (True, (), False)
    assert rows_on({GPU: [own, beneath]}, own.key, GPU).decode_row(1, 8, 1024).kernels.keys() == {"q_b", "o", "attend"}


def test_several_tokens_a_sequence_get_a_row_of_separate_steps_that_were_searched_at_those_sizes(
    company, tmp_path, monkeypatch
):
    company.script(gains=GAINS)
    company.tune("--redo", SPECULATIVE)

    assert (company.rows()[0]["variant"], company.chosen()) == ("unfused", {"q_b": 2, "decode": 2, "o": 3})
    trials = company.card.log("trial")
    assert {one.get("m") or one.get("tokens") or one["batch"] * one["q_len"] for one in trials} == {24}
    assert company.run("check", "--json").json()["counts"] == {"ok": 1}

    company.run("emit", "layer_step", f"--out={tmp_path}/out", "--name=speculative")
    [rows] = emitted_rows(tmp_path / "out" / "speculative", monkeypatch)
    assert rows.decode_row(3, 8, 1024).kernels["decode"] == "sm_90/mla_decode/toy.id2.bf16.bf16"
    assert (rows.switches, rows.decode_row(1, 8, 1024)) == ([], None)

    company.table.write_text(
        company.table.read_text().replace('"decode"', '"attend"').replace("unfused", "fused_attend")
    )
    [row] = company.run("check", "--static", "--json").json()["rows"]
    assert row["status"] == "broken" and "at those sizes the layer has no step named 'attend'" in row["detail"]


def test_a_switch_is_known_by_its_variant(company, tmp_path, monkeypatch):
    company.script(gains=GAINS, absorbs=200)
    company.tune("--redo", SWITCH, SWITCH.replace("batch=1", "batch=2"))
    company.table.write_text(company.table.read_text().replace('"q_len": 1024, "batch": 1', '"q_len": 512, "batch": 1'))

    assert company.run("check", "--json").json()["counts"] == {"ok": 2}
    company.run("emit", "layer_step", f"--out={tmp_path}/out", "--name=by_variant")
    [rows] = emitted_rows(tmp_path / "out" / "by_variant", monkeypatch)
    assert ([row[:3] for row in rows.decode], rows.switches) == ([(1024, 2, 2048)], [(2048, 192)])


@pytest.mark.parametrize(
    ("sizes", "kernel", "reason"),
    [
        ("q_len=1,batch=5,kv_len=100", "fused_attend", "its step attend runs layer_attend toy.id4"),
        ("q_len=1,batch=9,kv_len=100", "untuned", "no decode row serves q_len=1,batch=9,kv_len=100"),
        ("q_len=3,batch=5,kv_len=100", "switch.absorb_up_to192", "takes its form from the row q_len=1024,batch=1"),
    ],
)
def test_show_explains_a_call_of_the_layer(company, sizes, kernel, reason):
    company.script(gains=GAINS, absorbs=200)
    company.tune("--redo", DECODE, SWITCH)

    [answer] = company.run("show", "layer_step", f"--shape={sizes},{KEY}", "--source", "--json").json()

    assert answer["kernel"] == kernel and any(reason in line for line in answer["why"])
    assert re.findall(r"kValue \+ (\d)", answer["source"]) == (["2", "3", "4"] if kernel == "fused_attend" else [])


def test_a_shape_that_does_not_fit_is_named(company):
    company.script(too_large=True)
    outcome = company.run("tune", "layer_step", "--redo", DECODE)
    assert outcome.status == 2
    assert "does not fit" in outcome.stderr


def test_a_model_plans_decode_steps_and_switches_unless_it_is_sparse(cli):
    def planned(model):
        listed = cli("tune", f"--model={model}", "--tp=8", "--dry-run", "--json").json()
        return [(row["shape"]["q_len"], row["shape"]["weights"]) for row in listed if row["op"] == "layer_step"]

    assert planned("deepseek-v3") == [(1, "fp8")] * 9 + [(1024, "fp8")] * 2
    assert planned("deepseek-v3.2") == []


@pytest.mark.parametrize(
    ("flags", "sizes"),
    [
        ("--model=kimi-k2 --q-len=3", [(1, 1), (1, 8), (1, 32), (3, 1), (3, 8), (3, 32), (1024, 1)]),
        ("--model=kimi-k2 --q-len=16", [(1, 1), (1, 8), (1, 32), (16, 1), (16, 8), (1024, 1)]),
        ("--model=kimi-k2 --q-len=1024", [(1, 1), (1, 8), (1, 32), (1024, 1)]),
        (f"--shape={KEY} --q-len=3", [(3, 1), (3, 8), (3, 32)]),
        (f"--shape={KEY},q_len=200000", [(200000, 1)]),
        (f"--shape={KEY},q_len=1024", [(1024, 1)]),
        (f"--shape={KEY},batch=8", [(1, 8), (1, 32)]),
    ],
)
def test_the_grid_follows_q_len(cli, flags, sizes):
    listed = cli("tune", "layer_step", *flags.split(), "--quick", "--dry-run", "--json").json()
    assert [(row["shape"]["q_len"], row["shape"]["batch"]) for row in listed] == sizes


@pytest.mark.parametrize(("model", "qkv_a_columns"), [("deepseek-v3", {2112}), ("glm-5", set())])
def test_a_model_keeps_its_shipped_rows_whatever_the_tensor_parallel_size(model, qkv_a_columns):
    table = Results(SHIPPED_RESULTS).tables(OPERATION)["h100-sxm"]
    kept = narrowed(OPERATION, table, [deploy(model, tp=1)]).rows
    assert {row.shape["n"] for row in kept if row.shape["heads"] == 16} == qkv_a_columns
    assert kept == [row for row in table.rows if row.shape["n"] in qkv_a_columns]


@pytest.mark.parametrize(
    ("call", "row"),
    [((1, 1, 10), (1, 1, 1024)), ((1, 2, 1025), (1, 8, 8192)), ((1, 8, 8193), None), ((1, 9, 10), None)],
)
def test_a_call_rounds_up_and_is_never_clamped(call, row):
    rows = LayerRows({}, [DecodeRow(1, batch, kv_len, {}) for batch in (1, 8) for kv_len in (1024, 8192)])
    found = rows_on({GPU._replace(name="Its Twin"): [rows]}, {}, GPU).decode_row(*call)
    assert (found and found[:3]) == row
    assert not rows_on({GPU._replace(sms=1): [rows]}, {}, GPU).decode


@pytest.mark.parametrize(("q_len", "row"), [(1, (1, 32, 8192)), (2, None), (3, (3, 8, 1024)), (4, (4, 32, 8192))])
def test_a_call_gets_only_a_row_of_its_own_q_len(q_len, row):
    own = LayerRows({}, [DecodeRow(3, 8, 1024, {})], is_own=True)
    shipped = LayerRows({}, [DecodeRow(1, 32, 8192, {}), DecodeRow(4, 32, 8192, {})])
    found = rows_on({GPU: [own, shipped]}, {}, GPU).decode_row(q_len, 2, 100)
    assert (found and found[:3]) == row


@pytest.mark.parametrize("limit", [64, 384])
def test_the_form_switches_where_the_row_says(limit):
    def is_absorbed(q_len):
        shape, options = Shape(16, 128, 128, True, False, 1, 1, 1), Options(q_len)
        return not schedule_for(shape, options, q_len, 1, 32768, SwitchRow(32768, limit)).passes

    assert is_absorbed(limit)
    assert not is_absorbed(limit + 1)
