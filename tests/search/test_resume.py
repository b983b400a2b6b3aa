"""A run that stops, however it stops, carries on from what is still valid."""

import signal
import time

import pytest

from autotune.codegen import recipe
from autotune.search import study, trials
from autotune.search.edge_heats import Range
from autotune.search.playoff import Judge
from tests.fake_gpu.card import TEMPLATE, TOP, children, is_alive, wait_until


def test_a_second_identical_run_does_no_work(card):
    card.script({1: {"us": 5.0, "per_m": 0.1}, 2: {"us": 9.4}})
    card.tune(sizes=[16, 64])
    files = {path: path.read_bytes() for path in (card.table, *card.cache.glob("studies/*"))}

    outcome = card.tune(sizes=[16, 64])

    assert card.log("trial") + card.log("verify") + card.log("race") == []
    assert outcome.stderr.count("already tuned") == 3
    assert {path: path.read_bytes() for path in files} == files


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)], ids=["ctrl-c", "kill"])
def test_a_signal_loses_only_the_running_trial_and_leaves_no_process(card, stop, status):
    card.write_space(range(1, 9))
    card.script({5: {"fault": "hang"}})
    card.clear_log()
    with card.tune_apart() as process:
        wait_until(lambda: 5 in card.tried())
        started = children(process.pid)
        process.send_signal(stop)
        stderr = process.communicate(timeout=10)[1]
    finished = set(card.tried()) - {5}

    assert process.returncode == status
    assert "Traceback" not in stderr
    assert ("the same command carries on" in stderr) == (stop == signal.SIGINT)
    assert card.log("trial")[-1]["pid"] in started
    wait_until(lambda: not any(map(is_alive, started)), limit_s=10)

    card.script({5: {"us": 10.0}})
    card.tune()
    assert card.tried() == sorted(set(range(1, 9)) - finished)
    assert card.winners() == {TOP: 5}


def test_a_stop_during_the_play_off_does_not_leave_the_row_of_a_smaller_search(card, monkeypatch):
    def interrupt(*_, **options):
        raise KeyboardInterrupt

    card.tune("--trials", 1)
    late = min({1, 2, 3} - set(card.tried()))
    card.script({late: {"us": 10.0}})
    with monkeypatch.context() as patch:
        patch.setattr(Judge, "decide", interrupt)
        assert card.run("tune", sizes=[TOP]).status == 130

    card.tune()

    assert (card.tried(), card.winners()) == ([], {TOP: late})


def test_the_time_limit_stops_a_search_and_the_same_command_finishes_it(card, monkeypatch):
    class Clock:
        """Each trial takes 1000 s."""

        @staticmethod
        def monotonic():
            return time.monotonic() + 1000 * len(card.tried())

    monkeypatch.setattr(trials, "time", Clock)

    first = card.tune("--time-limit", 1500, "--json")
    tried = card.tried()
    second = card.tune("--time-limit", 1500, "--json")

    assert (first.json()["finished"], first.json()["rows"], len(tried)) == (False, [], 2)
    assert "The time limit has passed" in first.stderr
    assert (second.json()["finished"], len(second.json()["rows"])) == (True, 1)
    assert sorted(tried + card.tried()) == [1, 2, 3]


def test_a_torn_journal_line_loses_only_its_own_trial(card):
    card.tune()
    last = int(card.log("trial")[-1]["kernel"][-1])
    [journal] = card.cache.glob("studies/*.journal")
    journal.write_bytes(journal.read_bytes()[:-20])

    card.tune()
    assert card.tried() == [last]

    card.tune()
    assert card.tried() == []


def test_a_damaged_journal_is_named(card):
    card.tune()
    [journal] = card.cache.glob("studies/*.journal")
    journal.write_bytes(b"junk\n" + journal.read_bytes())

    outcome = card.run("tune", sizes=[TOP])

    assert outcome.status == 2
    assert f"{journal} is damaged" in outcome.stderr


@pytest.mark.parametrize(
    ("change", "tried"),
    [
        ({}, []),
        ({"template": TEMPLATE.replace("+", "-")}, [1, 2, 3]),
        ({"value": 7}, [1, 2, 3]),
        ({"ids": [1, 2]}, [1, 2]),
        ({"constraints": {"not_three": "id != 3"}}, [1, 2]),
    ],
    ids=["only-moved", "template", "include", "knobs", "constraint"],
)
def test_a_changed_space_reuses_no_old_timing(card, change, tried):
    card.script({1: {"us": 10.0}})
    card.tune()
    card.write_space(**change)
    card.script({2: {"us": 10.0}})

    card.tune()

    assert (card.tried(), card.winners()) == (tried, {TOP: 2 if tried else 1})


def test_a_new_driver_or_compiler_reuses_no_old_timing(card, monkeypatch):
    card.tune()
    card.script({}, driver="2")
    card.tune()
    assert card.tried() == [1, 2, 3]

    monkeypatch.setattr(study, "compiler_identity", lambda backend: recipe.compiler_identity(backend) + " with -O0")
    card.tune()
    assert card.tried() == [1, 2, 3]


def test_processes_that_tune_at_once_lose_no_row_and_leave_the_journals_readable(card):
    card.script({2: {"us": 10.0}})
    with card.tune_apart(sizes=[8, 32]) as first, card.tune_apart(sizes=[16, 32]) as second:
        errors = [process.communicate(timeout=120)[1] for process in (first, second)]

    assert (first.returncode, second.returncode) == (0, 0), errors
    assert card.winners() == {8: 2, 16: 2, 32: 2, TOP: 2}
    card.tune(sizes=[8, 16, 32])
    assert card.tried() == []


def test_a_study_depends_on_the_modules_that_an_operation_borrows_its_answer_from():
    names = {"/".join(path.parts[-2:]) for path in study.problem_sources("mla_gen_pre")}
    assert {"mla_gen_pre/problem.py", "ops/absorb_problem.py", "qkv_a_gemm/problem.py"} <= names
    assert not any("mla_decode" in name for name in names)


def test_a_row_that_arrives_in_a_range_while_it_is_measured_has_it_measured_again(card, monkeypatch):
    def divide_then_intrude(*arguments):
        monkeypatch.setattr(Range, "divide", divide)
        division = divide(*arguments)
        with card.tune_apart(sizes=[32]) as other:
            wait_until(lambda: 32 in card.winners())
            other.kill()
        return division

    divide = Range.divide
    monkeypatch.setattr(Range, "divide", divide_then_intrude)
    card.script({1: {"us": 5.0, "per_m": 0.1}, 2: {"us": 8.8}})  # so the first division has an edge at 32

    card.tune(sizes=[64])

    assert [(row.shape["m"], row.edge) for row in card.rows()] == [(32, False), (64, False), (TOP, False)]
    assert card.run("check").status == 0


def test_a_row_that_is_decided_again_keeps_its_unknown_keys(card):
    card.tune()
    card.table.write_text(card.table.read_text().replace('{"shape"', '{"note": "ours", "shape"'))
    card.script({2: {"us": 10.0}})

    card.tune("--redo")

    assert [(row.config, row.extra) for row in card.rows()] == [({"id": 2}, {"note": "ours"})]
