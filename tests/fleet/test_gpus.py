"""`tune --gpus`: a worker for each GPU of one host."""

import itertools
import signal

import pytest

from tests.fake_gpu.card import TOP, is_alive, wait_until

SIZES = [8, 32, 64]


@pytest.fixture(autouse=True)
def all_visible(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_workers_share_the_shapes_and_end_with_the_table_of_one(card):
    kernels = {1: {"us": 5.0, "per_m": 0.1}, 2: {"us": 9.4}}
    card.script(kernels)
    alone = card.table_of_a_lone_worker(SIZES)
    card.script(kernels, trial_s=0.4)

    outcome = card.tune("--gpus", "0, 2", "--json", sizes=SIZES)

    assert card.trials() == list(itertools.product([*SIZES, TOP], [1, 2, 3]))
    assert {entry["device"] for entry in card.log("trial")} == {"0", "2"}
    assert any(row.edge for row in card.rows())
    assert card.table.read_text() == alone
    assert sorted(row["shape"]["m"] for row in outcome.json()["rows"]) == [*SIZES, TOP]
    assert (outcome.json()["finished"], len(outcome.json()["seconds"])) == (True, 4)


def test_cards_of_two_models_each_get_their_own_trials_and_table(card, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3,7")
    card.script({1: {"us_on": {"5": 5.0}}, 2: {"us_on": {"7": 5.0}}}, cards={"5": "Old Card", "7": "New Card"})

    report = card.tune("--gpus", "0,2", "--json").json()

    assert (card.winners("Old Card"), card.winners("New Card")) == ({TOP: 1}, {TOP: 2})
    assert card.tried() == [1, 1, 2, 2, 3, 3]
    assert {row["gpu"]: row["config"]["id"] for row in report["rows"]} == {"old-card": 1, "new-card": 2}


def test_an_error_on_one_gpu_names_it_and_stops_the_others(card):
    card.script({}, cards={"0": "Fake Card", "1": None}, fault="hang")

    outcome = card.run("tune", "--gpus", "0,1", sizes=[TOP])

    assert outcome.status == 2
    assert "error: on GPU 1 of --gpus: this command needs a CUDA GPU" in outcome.stderr
    wait_until(lambda: not any(is_alive(entry["pid"]) for entry in card.log("start")), limit_s=10)


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)], ids=["ctrl-c", "kill"])
def test_a_signal_leaves_no_worker_on_any_gpu(card, stop, status):
    card.script({}, fault="hang")
    card.clear_log()
    with card.tune_apart("--gpus", "0,1", sizes=[8]) as process:
        wait_until(lambda: len(card.log("trial")) == 2)
        process.send_signal(stop)
        stderr = process.communicate(timeout=10)[1]

    assert (process.returncode, "Traceback" in stderr) == (status, False)
    wait_until(lambda: not any(is_alive(entry["pid"]) for entry in card.log("trial")), limit_s=10)


def test_a_row_waits_for_the_top_row_while_its_worker_searches_on(card):
    card.script({1: {"us": 5.0}}, held_at=[TOP])
    card.clear_log()
    with card.tune_apart("--gpus", "0,1", sizes=[8, 32]) as process:
        wait_until(lambda: (32, 3) in card.trials())
        assert card.rows() == []
        card.script({1: {"us": 5.0}})
        assert process.wait() == 0

    assert (card.winners(), len(card.trials())) == ({8: 1, 32: 1, TOP: 1}, 9)


def test_a_shape_is_not_listed_as_skipped_when_another_gpu_has_tuned_it(card):
    card.script({}, too_large_on={"0": [8, 32], "1": [32]}, trial_s=0.3)

    report = card.tune("--gpus", "0,1", "--json", sizes=[8, 32]).json()

    assert sorted(row["shape"]["m"] for row in report["rows"]) == [8, TOP]
    assert [("m=32," in reason) for reason in report["skipped"]] == [True]


def test_workers_share_an_operation_with_several_axes(card):
    card.write_space(op="mla_decode")
    card.script({2: {"us": 5.0}}, trial_s=0.1)
    arguments = "mla_decode", "--shape=heads=16,batch=4,kv_len=1024", "--json"

    shared = card.tune(*arguments, "--gpus", "0,1", sizes=()).json()["rows"]

    assert len(card.tried()) == 3 * len(shared) > 3
    assert {row["config"]["id"] for row in shared} == {2}
    assert sorted(map(str, card.tune(*arguments, sizes=()).json()["rows"])) == sorted(map(str, shared))
    assert card.tried() == []


def test_the_time_limit_holds_for_every_worker(card):
    report = card.tune("--gpus", "0,1", "--time-limit", 0, "--json").json()

    assert (report["finished"], report["rows"], card.tried()) == (False, [], [])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        *((["--gpus", text], "Give each GPU's number once") for text in ("", "0,0", "0,", "all", "-1", "0-3", "²")),
        (["--gpus", "2"], "--gpus names GPU 2, but CUDA_VISIBLE_DEVICES='4,5' shows 2"),
        (["--gpus", "0,1", "--redo"], "Give --gpus one GPU"),
    ],
)
def test_a_bad_list_is_refused_before_a_gpu_is_opened(card, monkeypatch, arguments, words):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5")

    outcome = card.run("tune", *arguments, sizes=[TOP])

    assert (outcome.status, card.log("start")) == (2, [])
    assert words in outcome.stderr
