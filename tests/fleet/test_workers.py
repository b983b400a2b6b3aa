"""`tune --workers`: several on one GPU, which take turns at timing."""

import itertools
import signal
import subprocess
import sys

import pytest

from autotune.cli.tune import _usual_workers
from tests.fake_gpu.card import ROOT, TOP, wait_until

SIZES = [8, 32, 64]
# Writes a letter for each piece of work, and never looks at a lock itself. A dot stands for a drained GPU.
USER = """
import os, sys, time
from autotune.measure import turns
log = os.open(sys.argv[1], os.O_WRONLY | os.O_APPEND)
turns.join("a GPU", lambda: os.write(log, b"."))
with turns.sharing():
    for _ in range(int(sys.argv[3])):
        with turns.alone(), turns.alone():
            os.write(log, b"["), time.sleep(float(sys.argv[4])), os.write(log, b"]")
        time.sleep(0.02)
    while sys.argv[2]:
        os.write(log, sys.argv[2].encode()), time.sleep(0.001)
"""


@pytest.fixture
def user(tmp_path, monkeypatch):
    def start(letter="", timings=0, seconds=0.02):
        command = [sys.executable, "-c", USER, start.log, letter, str(timings), str(seconds)]
        started.append(subprocess.Popen(command, cwd=ROOT))
        return started[-1]

    monkeypatch.setenv("TMPDIR", str(tmp_path))
    started, start.log = [], tmp_path / "log"
    start.log.touch()
    yield start
    for process in started:
        process.kill(), process.wait()


def test_the_others_drain_and_pause_while_one_times(user):
    user("a"), user("b")
    wait_until(lambda: {"a", "b"} <= set(user.log.read_text()))

    assert [timer.wait(60) for timer in (user(timings=5), user(timings=5))] == [0, 0]

    *before, _ = user.log.read_text().split("[]")
    assert len(before) == 10
    assert all(part.endswith(".") for part in before)
    assert {"a", "b"} <= set("".join(before[1:]))


def test_one_that_dies_in_its_turn_frees_the_gpu(user):
    timer = user(timings=1, seconds=600)
    wait_until(lambda: "[" in user.log.read_text())
    user("a")

    timer.send_signal(signal.SIGKILL)

    wait_until(lambda: "a" in user.log.read_text())


def test_they_share_the_shapes_and_end_with_the_table_of_one(card):
    kernels = {1: {"us": 5.0, "per_m": 0.1}, 2: {"us": 9.4}}
    card.script(kernels)
    alone = card.table_of_a_lone_worker(SIZES)
    card.script(kernels, trial_s=0.4)

    report = card.tune("--workers", 2, "--json", sizes=SIZES).json()

    assert card.trials() == list(itertools.product([*SIZES, TOP], [1, 2, 3]))
    assert len({entry["pid"] for entry in card.log("trial")}) == 2
    assert card.table.read_text() == alone
    assert (report["finished"], len(report["rows"]), len(report["seconds"])) == (True, 4, 4)


@pytest.mark.parametrize("fault", ["crash", "memory"])
def test_a_mishap_in_company_is_not_held_against_the_kernel(card, fault):
    card.script({1: {"us": 5.0, "fault_in_company": fault}, 2: {"us": 9.0}})

    report = card.tune("--workers", 2, "--json").json()

    assert (card.winners(), report["finished"], report["skipped"]) == ({TOP: 1}, True, [])


@pytest.mark.slow
def test_the_rows_of_workers_that_left_are_in_the_summary(card):
    card.script({1: {"us": 5.0}}, held_at=[32, 64])
    card.use_rig("rig", limit_s=25)

    report = card.tune("--workers", 2, "--time-limit", 25, "--json", sizes=SIZES).json()

    assert sorted(row["shape"]["m"] for row in report["rows"]) == sorted(card.winners())
    assert (TOP in card.winners(), report["finished"]) == (True, False)


def test_only_a_lone_worker_finds_a_shape_too_large(card):
    card.script({1: {"us": 5.0}}, most_m=100, most_m_in_company=10)

    report = card.tune("--workers", 2, "--json", sizes=[8, 64]).json()

    assert sorted(row["shape"]["m"] for row in report["rows"]) == [8, 64]
    assert [f"m={TOP}," in reason for reason in report["skipped"]] == [True]


@pytest.mark.parametrize(
    ("cores", "shapes", "gpus", "workers"),
    [(2, 200, 1, 1), (16, 200, 1, 5), (16, 9, 1, 1), (16, 200, 2, 2), (256, 999, 2, 5)],
)
def test_their_number_follows_the_cores_and_the_shapes(monkeypatch, cores, shapes, gpus, workers):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(cores))

    assert _usual_workers({"op": [{}] * shapes}, gpus) == workers
