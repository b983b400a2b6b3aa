"""`tilefit bench` builds the real package. Only the function that would run it on the GPU is scripted."""

import errno
import os

import pytest

from tests.fake_gpu.card import TOP
from tests.samples import assert_refused

MODEL = "--model=deepseek-v3", "--tp=8", "--page-size=32"


@pytest.fixture
def card(card):
    """Has a generated kernel up to m=16, and the vendor's above."""
    card.script_bench()
    card.write_space([1], constraints={"small": "m <= 16"})
    card.script({1: {"us": 10.0}})
    return card


def test_each_row_is_timed_and_the_vendors_are_no_wins(card):
    card.tune(sizes=[16])

    report, text = card.run("bench", "--json").json(), card.run("bench").stdout

    assert report["gpu"]["name"] == "Fake Card"
    assert [(row["shape"]["m"], row["kernel"], row["time_us"], row["speedup"]) for row in report["rows"]] == [
        (16, "toy.id1", 10.0, 2.0),
        (TOP, "cublas", 20.0, 1.0),
    ]
    assert "2.00x over the baseline on 1 shapes" in text


def test_a_shape_between_rows_is_timed_on_the_kernel_that_serves_it(card):
    card.tune(sizes=[16])

    rows = card.run("bench", "--json", sizes=[5, 17]).json()["rows"]

    assert [(row["shape"]["m"], row["kernel"], row["time_us"]) for row in rows] == [
        (5, "toy.id1", 10.0),
        (17, "cublas", 20.0),
    ]


def test_a_wrong_kernel_is_status_1_and_a_shape_too_large_is_skipped(card):
    card.tune(sizes=[16])
    card.script({1: {"wrong_at": [16]}}, most_m=100)

    outcome = card.run("bench", "--json", sizes=[16, 17, TOP])

    assert outcome.status == 1
    assert [row["shape"]["m"] for row in outcome.json()["rows"]] == [17]
    assert "Failed: wrong" in outcome.stderr
    assert "Skipped: qkv_a_gemm at m=16384" in outcome.stderr


def test_nothing_to_time_is_status_2(card):
    card.results.mkdir()

    outcome = card.run("bench")

    assert outcome.status == 2
    assert "nothing was timed on Fake Card" in outcome.stderr


def test_no_gpu_is_status_2(card, monkeypatch):
    card.results.mkdir()
    card.use_real_rig()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    outcome = card.run("bench", sizes=[16])

    assert (outcome.status, outcome.stdout) == (2, "")
    assert "needs a CUDA GPU" in outcome.stderr


def test_a_workload_is_timed_and_no_other_row(card, tmp_path):
    card.tune(sizes=[16])
    (tmp_path / "shapes.csv").write_text("op,m,n,k\nqkv_a_gemm,5,64,128\nqkv_a_gemm,5,64,128\nqkv_a_gemm,99,64,128\n")

    rows = card.run("bench", "--json", "--workload", tmp_path / "shapes.csv").json()["rows"]

    assert [(row["shape"]["m"], row["kernel"]) for row in rows] == [(5, "toy.id1"), (99, "cublas")]


def test_peers_are_compared_and_one_that_crashes_loses_no_other(card):
    card.tune(sizes=[16])
    card.script({1: {"us": 10.0}}, peers={"DeepGEMM": 40.0, "dsv3_fused_a_gemm": "crash"})

    outcome = card.run("bench", "--peers")

    assert outcome.status == 0
    assert "m=16,n=64,k=128,dtype=bf16 10.00 1.0e-03 40.00 2.0e-03 DeepGEMM 4.00" in " ".join(outcome.stdout.split())
    assert "2.83x over the best peer on 2 shapes (geometric mean; the least is 2.00x)" in outcome.stdout
    assert "FlashInfer tinygemm is left out at 2 of 2 shapes: not installed" in outcome.stdout
    assert "dsv3_fused_a_gemm is left out at 2 of 2 shapes: the process died" in outcome.stdout


def test_the_best_peer_is_the_fastest(card):
    card.tune(sizes=[16])
    card.script({1: {"us": 10.0}}, peers={"DeepGEMM": 15.0, "dsv3_fused_a_gemm": 18.0})

    [row] = card.run("bench", "--peers", "--json", sizes=[16]).json()["rows"]

    assert (row["best_peer"], row["peer_speedup"]) == ("DeepGEMM", 1.5)


def test_a_model_is_timed_at_the_rows_of_its_own_heads(card):
    card.write_space([1], vendor=False, op="mla_decode")
    card.tune("--shape=heads=16,batch=256,kv_len=131072", "--shape=heads=20,batch=256,kv_len=131072", sizes=())

    every, own = (card.run("bench", "mla_decode", "--json", *more).json()["rows"] for more in ([], MODEL))

    assert [row["shape"]["heads"] for row in every] == [16, 20]
    assert [(row["shape"]["heads"], row["shape"]["page_size"], row["kernel"]) for row in own] == [(16, 32, "toy.id1")]


def test_a_model_is_timed_at_rows_that_other_heads_were_tuned_for(card):
    card.write_space([1], vendor=False, op="mla_decode")
    card.tune("--shape=heads=128,batch=256,kv_len=131072", sizes=())

    [row] = card.run("bench", "mla_decode", "--json", *MODEL).json()["rows"]

    assert (row["shape"]["heads"], row["shape"]["q_len"]) == (16, 8)


def test_prefill_with_no_table_is_timed_at_its_own_lengths_whatever_decode_is_given(card):
    card.write_space([1], vendor=False, op="mla_prefill")
    card.results.mkdir()

    rows = card.run("bench", "mla_prefill", "--json", *MODEL, "--q-len=3", "--kv-dtype=fp8").json()["rows"]

    assert {(row["shape"]["q_len"], row["shape"]["kv_dtype"]) for row in rows} == {(1024, "bf16"), (4096, "bf16")}


def test_two_page_sizes_are_both_timed_but_not_exported_over_each_other(card, tmp_path):
    card.write_space([1], vendor=False, op="mla_decode")
    card.results.mkdir()
    flags = "mla_decode", "--shape=heads=16,batch=1,kv_len=512", "--page-size=16", "--page-size=64", "--json"

    assert [row["shape"]["page_size"] for row in card.run("bench", *flags).json()["rows"]] == [16, 64]
    outcome = card.run("bench", *flags, f"--export={tmp_path / 'perf'}")
    assert_refused(outcome, "page sizes 16 and 64")
    assert "Timing" not in outcome.stderr and not (tmp_path / "perf").exists()


def test_an_export_that_fails_still_prints_the_times(card, tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    card.results.mkdir()
    card.run("bench", sizes=[8])  # which writes its package
    monkeypatch.setattr(os, "fsync", full_disk)
    outcome = card.run("bench", "--json", f"--export={tmp_path / 'perf'}", sizes=[8])

    assert (outcome.status, len(outcome.json()["rows"])) == (2, 1)
    assert "gemm_perf.parquet: No space left on device" in outcome.stderr
