"""`tilefit bench` builds the real package. Only the function that would run it on the GPU is scripted."""

import pytest

from tests.fake_gpu.card import REAL_WORKER, TOP, Card


@pytest.fixture
def card(tmp_path, monkeypatch, cli):
    """Has a generated kernel up to m=16, and the vendor's above."""

    def ask(self, op, shape, kernels, module, *arguments, **options):
        module = "tests.fake_gpu.rig" if module == "autotune.bench.package" else module
        return real_ask(self, op, shape, kernels, module, *arguments, **options)

    real_ask = REAL_WORKER.ask
    monkeypatch.setattr(REAL_WORKER, "ask", ask)
    card = Card(tmp_path, monkeypatch, cli)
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
