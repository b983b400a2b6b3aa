"""`tune --lengths`, and top-k's row for any length."""

import json
import shlex

import pytest

from autotune.search.study import trials_behind
from tests.cli.test_tune import assert_refused

WIDE = "--shape=tokens=8,kv_len=1048576"
KERNELS = {1: {"us": 5.0}, 2: {"us_with": {"mixed": 4.0}}, 3: {"us_with": {"2000+90000": 3.0}}}


@pytest.fixture
def topk(card):
    """Runs a command, and gives the lengths and the kernel's id of each row that is not an edge, by its width."""
    card.use_rig("formless_rig")
    card.write_space(op="topk_indices", vendor=False)
    card.script(KERNELS)

    def run(command, *more):
        outcome = card.run(command, "topk_indices", *more)
        assert outcome.status == 0, outcome.stderr
        rows = json.loads(card.table.with_stem("topk_indices").read_text())["rows"]
        return {r["shape"]["kv_len"]: (r["shape"].get("lengths"), r["config"]["id"]) for r in rows if not r["edge"]}

    return run


def timed(card, event):
    return {entry.get("lengths") for entry in card.log(event) if entry["kv_len"] == 1 << 20}


def test_the_flag_goes_to_the_rows_for_any_length_and_changes_nothing_else(listed):
    models = "--model=deepseek-v3", "--model=deepseek-v3.2", "--model=qwen4-exp", "--tp=8"
    usual, own = listed(*models), listed(*models, "--lengths", "90000, 02000")

    least = {"mla_decode": 131072, "paged_indexer_logits": 131072, "layer_step": 131072, "topk_indices": 131073}
    least["qsa_scores"] = 131072
    is_loose = [shape["op"] in least and shape["kv_len"] >= least[shape["op"]] for shape in usual]
    assert own == [s | {"lengths": "2000+90000"} if loose else s for s, loose in zip(usual, is_loose, strict=True)]
    assert {shape["op"] for shape in own if "lengths" in shape} == least.keys()
    assert {shape["op"] for shape in usual if "lengths" in shape} == {"topk_indices", "qsa_scores"}


@pytest.mark.parametrize(
    ("flags", "widths"),
    [("", [8192, 32768]), ("--quick", [32768]), ("--max-len 5000 --max-batch 4", [8192])],
)
def test_every_token_count_of_top_k_has_full_rows_and_one_for_any_length(listed, flags, widths):
    shapes = listed("topk_indices", "--model=deepseek-v3.2", *flags.split())

    for tokens in {1, 4096, *(shape["tokens"] for shape in shapes)}:
        rows = [(shape["kv_len"], shape.get("lengths")) for shape in shapes if shape["tokens"] == tokens]
        assert rows == [*((width, None) for width in widths), (1 << 20, "mixed")]


def test_only_the_widest_of_qwens_top_k_rows_take_the_lengths(cli):
    rows = cli("tune", "topk_indices", "--model=qwen4-exp", "--dry-run", "--lengths=2000", "--json").json()
    widths = {(row["shape"]["kv_len"], row["shape"].get("lengths")) for row in rows}
    assert widths == {(8192, None), (32768, None), (1 << 20, "2000")}


def test_with_no_row_for_any_length_the_flag_says_that_it_did_nothing(cli):
    outcome = cli("tune", "sparse_gqa", "--model=qwen4-exp", "--dry-run", "--lengths=2000")
    assert "sparse_gqa" in outcome.stdout and "lengths" not in outcome.stdout
    assert "--lengths changes nothing" in outcome.stderr


@pytest.mark.parametrize(
    ("flags", "rows"),
    [
        ("--model=qwen4-exp", {(32768, None), (131072, "mixed")}),
        ("--model=qwen4-exp --quick", {(131072, "mixed")}),
        ("--shape=kv_len=4096 --quick", {(4096, None), (131072, "mixed")}),
        ("--shape=kv_len=131072", {(131072, "mixed")}),
        ("--shape=kv_len=4096,lengths=500", {(4096, "500"), (131072, "500")}),
        ("--shape=batch=1,kv_len=131072", {(131072, None)}),  # as `check` names a row that was timed full
    ],
)
def test_the_top_rows_of_qwens_scores_are_for_any_length(listed, flags, rows):
    shapes = listed("qsa_scores", *flags.split())
    assert {
        (shape["kv_len"], shape.get("lengths")) for shape in shapes if shape["batch"] == shape["q_len"] == 1
    } == rows


def test_a_shape_with_lengths_and_one_size_missing_is_still_filled_in(listed):
    shapes = listed("--shape=heads=16,q_len=1,kv_len=131072,lengths=500")
    assert [(s["op"], s["batch"], s["lengths"]) for s in shapes][:2] == [("mla_decode", b, "500") for b in (1, 8)]


@pytest.mark.parametrize(
    ("argument", "words"),
    [
        ("--lengths=", "--lengths '': '' is no length"),
        ("--lengths=2k", "'2k' is no length. Give whole numbers from 1 to 1048576, as in 2000,16000,100000."),
        ("--lengths=100,0", "'0' is no length"),
        ("--lengths=-5", "'-5' is no length"),
        ("--lengths=1048577", "'1048577' is no length"),
        ("--lengths=1,2,3,4", "4 lengths, and 3 are timed at most"),
        ("--shape=heads=16,lengths=long", "'long' is no length. Give whole numbers from 1 to 1048576, as in 2000+"),
        ("--shape=m=1,n=64,k=128,lengths=100", "has no size named 'lengths'"),
    ],
)
def test_bad_lengths_are_refused(cli, argument, words):
    assert_refused(cli("tune", "--model=deepseek-v3", "--dry-run", argument), words)


def test_a_full_row_is_checked_full_until_tuning_replaces_it(card, topk):
    assert topk("tune", WIDE, "--redo") == {1 << 20: (None, 1)}
    topk("check")
    assert timed(card, "race") == {None}

    rows = topk("tune", "--shape=tokens=8")

    assert rows == {8192: (None, 1), 32768: (None, 1), 1 << 20: ("mixed", 2)}
    served = [card.run("show", f"--shape=tokens=8,kv_len={width}", "--json").json() for width in (32768, 65536)]
    assert [answer["config"]["id"] for [answer] in served] == [1, 2]


def test_missing_keeps_a_row_that_was_tuned_on_other_lengths(card, topk):
    topk("tune", WIDE, "--lengths=2000,90000")

    assert topk("tune", WIDE, "--missing") == {1 << 20: ("2000+90000", 3)}
    assert card.log("trial") == []


def test_other_lengths_start_a_new_search_and_the_same_ones_do_not(card, topk):
    topk("tune", WIDE, "--lengths=2000")
    assert topk("tune", WIDE, "--lengths=2000,90000") == {1 << 20: ("2000+90000", 3)}
    assert (len(card.log("trial")), timed(card, "trial")) == (3, {"2000+90000"})
    [row] = (row for row in card.run("show", "topk_indices", "--json").json() if not row["edge"])
    assert len(trials_behind(row["study"])) == 3

    topk("tune", WIDE, "--lengths=90000,2000")
    assert card.log("trial") == card.log("race") == []
    assert topk("tune", WIDE, "--lengths=2000") == {1 << 20: ("2000", 1)}


@pytest.mark.parametrize("lengths", ["2000", "2000+90000"])
def test_check_uses_a_rows_lengths_and_prints_a_command_that_keeps_them(card, cli, topk, lengths):
    topk("tune", WIDE, f"--lengths={lengths}")
    card.script({1: {"us": 9.0}, 2: {"us_with": {lengths: 7.0}}, 3: {"us": 9.0}})

    [command] = card.run("check", "--json").json()["retune"]["fake-card"]

    assert timed(card, "race") == {lengths}
    assert cli(*shlex.split(command)[1:]).status == 0
    assert topk("check") == {1 << 20: (lengths, 2)}


def test_workers_on_several_gpus_get_the_lengths(card, topk, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert topk("tune", WIDE, "--lengths=2000,90000", "--gpus=0,1") == {1 << 20: ("2000+90000", 3)}
    assert len(card.log("trial")) == 3
