"""`tilefit check` on a scripted GPU."""

import shlex
from dataclasses import replace

import pytest

from autotune.ops import operation
from autotune.tables.store import Results
from tests.fake_gpu.card import TOP, Card
from tests.fake_gpu.rig import GPU
from tests.samples import assert_refused


@pytest.fixture
def card(tmp_path, monkeypatch, cli):
    """Has one row, of 10 us against the baseline's 20."""
    card = Card(tmp_path, monkeypatch, cli)
    card.write_space([1])
    card.script({1: {"us": 10.0}})
    card.tune()
    return card


def check(card, *more):
    outcome = card.run("check", "--json", *more)
    return outcome.status, [row["status"] for row in outcome.json()["rows"]]


def test_a_row_is_slower_only_beyond_the_tolerance_and_against_this_runs_baseline(card):
    before = card.table.read_bytes()
    card.script({1: {"us": 10.4}})
    assert check(card) == (0, ["ok"])
    card.script({1: {"us": 15.0}, "cublas": {"us": 30.0}})
    assert check(card) == (0, ["ok"])
    card.script({1: {"us": 10.0}, "cublas": {"us": 15.0}})
    assert check(card) == (0, ["ok"])

    card.script({1: {"us": 10.6}})
    assert check(card, "--tolerance", 7) == (0, ["ok"])
    outcome = card.run("check")

    assert outcome.status == 1
    assert "slower: fake-card/qkv_a_gemm m=16384,n=64,k=128,dtype=bf16: by 6.0%" in outcome.stdout
    assert len(card.log("race")) == 2
    assert card.table.read_bytes() == before


def test_a_row_that_was_tuned_slower_than_the_baseline_is_no_regression(card):
    card.write_space([1], vendor=False)
    card.script({1: {"us": 30.0}})
    card.tune()

    assert check(card) == (0, ["ok"])


@pytest.mark.parametrize(
    "bug", [{"wrong_at": [TOP]}, {"wrong_at": [1]}, {"wrong_in": "fp16"}, {"fault": "race"}], ids=str
)
def test_a_row_that_fails_anywhere_in_its_range_is_wrong(card, bug):
    card.script({1: {"us": 10.0, **bug}})

    assert check(card) == (1, ["wrong"])


def test_a_row_is_verified_from_the_least_size_that_its_kernel_takes(card):
    card.write_space([1], constraints={"large": "m > 16"})
    card.tune(sizes=[16])
    card.table.write_text("\n".join(line for line in card.table.read_text().splitlines() if '"m": 16,' not in line))

    assert check(card) == (0, ["ok"])
    assert {entry["m"] for entry in card.log("verify")} == {17, TOP}


def test_an_edge_is_verified_only_on_calls_of_its_own_row(card):
    """Its 24 query rows are those of no searched row, and batches up to 8 go to another."""
    op = operation("mla_decode")
    card.write_space([1], vendor=False, op=op.name)
    card.run("tune", op.name, *(f"--shape=heads=32,q_len=1,batch={batch},kv_len=8192" for batch in (8, 256)))

    def with_an_edge(rows):
        top = max(rows, key=lambda row: op.order(row.shape))
        return [*rows, replace(top, shape={**top.shape, "heads": 24, "batch": 100}, edge=True)]

    Results(card.results).update(op, GPU, {"driver": "1"}, with_an_edge)

    assert card.run("check", op.name).status == 0
    probes = [(entry["heads"], entry["batch"]) for entry in card.log("verify")]
    assert probes[probes.index((24, 100)) + 1] == (1, 9)


def test_a_row_that_does_not_fit_in_memory_fails(card):
    card.script({}, most_m=100)

    assert check(card) == (1, ["broken"])


def test_update_measures_a_stale_row_again_without_a_search(card):
    [old] = card.rows()
    card.write_space([1], value=7)
    card.script({1: {"us": 9.0}})
    assert check(card) == (1, ["stale"])
    assert check(card, "--allow-stale") == (0, ["stale"])
    assert card.rows() == [old]

    assert check(card, "--update") == (0, ["updated"])

    [new] = card.rows()
    assert card.tried() == []
    assert (new.time_us, new.config) == (9.0, old.config)
    assert new.fingerprint != old.fingerprint
    assert check(card) == (0, ["ok"])


def test_update_never_stores_a_regression_unasked_nor_a_wrong_row(card):
    before = card.table.read_bytes()
    card.write_space([1], value=7)

    card.script({1: {"us": 9.0, "wrong_in": "fp16"}})
    assert check(card, "--update", "--allow-stale") == (1, ["wrong"])
    card.script({1: {"us": 12.0}})
    assert check(card, "--update", "--allow-stale") == (1, ["slower"])
    assert card.table.read_bytes() == before

    assert check(card, "--update", "--tolerance", 25) == (0, ["updated"])
    assert card.rows()[0].time_us == 12.0


def test_update_leaves_a_current_row_as_it_is(card):
    before = card.table.read_bytes()
    card.script({1: {"us": 10.3}})

    assert check(card, "--update") == (0, ["ok"])
    assert card.table.read_bytes() == before


@pytest.mark.parametrize(
    ("ours", "baseline", "news"),
    [
        (10.0, 19.2, ""),
        (8.0, 16.0, ""),
        (5.0, 20.0, ""),
        (10.0, 15.0, "cuBLAS got faster, from 20.0 to 15.0 us, and this takes 10.0"),
        (10.0, 9.0, "cuBLAS got faster, from 20.0 to 9.0 us, and this takes 10.0; tune it again"),
    ],
    ids=["noise", "faster host", "faster row", "faster baseline", "overtaken"],
)
def test_a_faster_baseline_is_news_but_no_failure(card, ours, baseline, news):
    card.script({1: {"us": ours}, "cublas": {"us": baseline}})

    outcome = card.run("check", "--json")

    [found] = outcome.json()["rows"]
    assert (outcome.status, found["status"], found["baseline_faster"], found["detail"]) == (0, "ok", bool(news), news)


@pytest.mark.parametrize("fault", [{"us_at": {8: 14.0}}, {"wrong_at": [8]}], ids=["slower", "wrong"])
def test_the_printed_command_mends_the_failed_row_and_tunes_no_other(card, cli, fault):
    card.write_space([1, 2], vendor=False)
    card.script({1: {"us": 10.0}, 2: {"us": 12.0}})
    card.tune(sizes=[8])
    card.script({1: {"us": 10.0, **fault}, 2: {"us": 12.0}})
    *_, command, _ = card.run("check").stdout.splitlines()
    card.clear_log()

    outcome = cli(*shlex.split(command)[1:], "--json")

    assert [(row["shape"]["m"], row["config"]) for row in outcome.json()["rows"]] == [(8, {"id": 2})]
    assert (card.tried(), card.winners()[TOP]) == ([], 1)
    assert card.run("check").status == 0


def test_redo_takes_only_whole_rows(card):
    assert_refused(card.run("tune", "--redo", "--model", "deepseek-v3"), "each row's --shape")
    assert_refused(card.run("tune", "qkv_a_gemm", "--redo", "--shape", "n=64,k=128"), "lacks m")
