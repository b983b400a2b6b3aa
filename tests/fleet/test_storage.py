"""`tune --storage`: hosts that share a job through a real PostgreSQL."""

import contextlib
import itertools

import pytest

from autotune.search import database
from tests.fake_gpu.card import TOP, wait_until
from tests.fleet.conftest import PASSWORD

SIZES = [8, 16, 32, 64, 128]
KERNELS = {1: {"us": 5.0, "per_m": 0.1}, 2: {"us": 9.4}}
EVERY_TRIAL = list(itertools.product([*SIZES, TOP], [1, 2, 3]))


@contextlib.contextmanager
def at_work(hosts, storage, sizes=SIZES):
    """Starts them all, and on the way out waits for each to succeed. The list then holds their messages."""
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(host.tune_apart("--storage", storage, sizes=sizes)) for host in hosts]
        messages = []
        yield messages
        messages += [process.communicate(timeout=300)[1] for process in processes]
    assert [process.returncode for process in processes] == [0] * len(hosts), messages


def work(hosts, storage, sizes=SIZES):
    with at_work(hosts, storage, sizes) as messages:
        pass
    return messages


def stored_trials(server, storage):
    return int(server.psql("SELECT count(*) FROM trials", storage))


def test_four_hosts_finish_each_shape_once_and_each_ends_with_the_whole_table(card, server, storage):
    card.script(KERNELS)
    card.tune(sizes=SIZES)
    card.script(KERNELS, trial_s=0.5)
    card.clear_log()
    hosts = [card.other_host(name) for name in "abcd"]

    messages = work(hosts, storage)

    assert (card.trials(), stored_trials(server, storage)) == (EVERY_TRIAL, len(EVERY_TRIAL))
    assert len({entry["pid"] for entry in card.log("trial")}) > 1
    assert "".join(messages).count(" s left)") == len(SIZES) + 1
    assert any(row.edge for row in card.rows())
    assert [host.table.read_text() for host in hosts] == [card.table.read_text()] * 4


def test_a_host_brings_its_finished_work_and_a_late_one_takes_it_without_timing_anything(card, storage):
    card.script(KERNELS)
    card.tune(sizes=[8])
    card.tune("--storage", storage, sizes=[8, 64])
    assert card.trials() == [(64, 1), (64, 2), (64, 3)]
    card.clear_log()
    late = card.other_host("late")

    [messages] = work([late], storage, [8, 64])

    assert (card.log("trial"), messages.count("by another worker")) == ([], 3)
    assert late.winners() == card.winners()


def test_a_row_from_another_host_is_verified_over_the_range_that_it_serves_here(card, storage):
    card.write_space(vendor=False)
    card.script({1: {"us": 5.0, "wrong_at": [13]}, 2: {"us": 9.0}})
    card.tune("--storage", storage, sizes=[64])
    assert card.winners()[64] == 1
    other = card.other_host("other")

    work([other], storage, [12, 64])

    assert {m: other.winners()[m] for m in (12, 64)} == {12: 1, 64: 2}


def test_another_model_of_card_or_another_driver_shares_no_trial(card, storage):
    card.script({1: {"us": 5.0}})
    card.tune("--storage", storage)
    for name, facts in [("New Card", {"cards": {"0": "New Card"}}), ("Fake Card", {"driver": "2"})]:
        card.script({2: {"us": 5.0}}, **facts)
        card.clear_log()
        host = card.other_host(name)
        with host.tune_apart("--storage", storage, CUDA_VISIBLE_DEVICES="0") as process:
            assert process.wait() == 0
        assert (card.tried(), host.winners(name)) == ([1, 2, 3], {TOP: 2})


def test_a_killed_hosts_shape_is_taken_up_with_its_finished_trials(card, storage):
    card.write_space(range(1, 9))
    card.script({5: {"fault": "hang"}})
    card.clear_log()
    heir = card.other_host("heir")
    with card.tune_apart("--storage", storage) as first:
        wait_until(lambda: 5 in card.tried())
        card.script({5: {"us": 10.0}})
        with at_work([heir], storage, [TOP]):
            wait_until(lambda: len(card.log("start")) == 2)
            first.kill()

    assert (card.tried(), heir.winners()) == (sorted([*range(1, 9), 5]), {TOP: 5})


def test_hosts_ride_out_a_crash_of_the_database_and_lose_no_trial(card, server, storage):
    card.script(KERNELS, trial_s=0.3)
    card.clear_log()
    hosts = [card, card.other_host("other")]

    with at_work(hosts, storage) as messages:
        wait_until(lambda: len(card.log("start")) == 2 and len(card.tried()) >= 5)
        server.crash()
        server.start()

    assert "The database has failed" in "".join(messages)
    assert sorted(set(card.trials())) == EVERY_TRIAL
    assert len(card.trials()) <= len(EVERY_TRIAL) + len(hosts)  # a shape may change hands before its last upload
    assert hosts[0].winners() == hosts[1].winners()
    assert {*SIZES, TOP} <= card.winners().keys()


def test_a_database_that_stays_down_ends_the_run_and_the_next_run_uploads_what_was_left(
    card, server, storage, monkeypatch
):
    def crash_then_upload(study, candidate):
        if len(study.outcomes) == 2:
            server.crash()
        upload(study, candidate)

    upload = database._SharedStudy._upload
    with monkeypatch.context() as patch:
        patch.setattr(database, "PATIENCE_S", 1)
        patch.setattr(database._SharedStudy, "_upload", crash_then_upload)
        outcome = card.run("tune", "--storage", storage, sizes=[TOP])
    server.start()
    before = card.tried()

    assert (outcome.status, len(before), stored_trials(server, storage)) == (2, 2, 1)
    assert "error: the database of --storage has failed" in outcome.stderr
    card.tune("--storage", storage)
    assert (sorted(before + card.tried()), stored_trials(server, storage)) == ([1, 2, 3], 3)


@pytest.mark.parametrize("fault", [{"us": 30.0}, {"us": 5.0, "wrong_at": [TOP]}], ids=["slower", "wrong"])
@pytest.mark.parametrize("is_shared", [True, False])
def test_a_repair_on_one_host_reaches_the_others(card, storage, fault, is_shared):
    card.script({1: {"us": 5.0}})
    card.tune("--storage", storage)
    work([other := card.other_host("other")], storage, [TOP])
    card.script({1: fault, 2: {"us": 6.0}})

    card.tune("--redo", *["--storage", storage] * is_shared)
    card.tune("--storage", storage)
    work([other], storage, [TOP])

    assert card.winners() == other.winners() == {TOP: 2}


@pytest.mark.parametrize("redo", [True, False], ids=["redo", "new-host"])
def test_an_edge_row_that_has_gone_wrong_does_not_come_back_from_the_database(card, storage, redo):
    card.script(KERNELS)
    card.tune("--storage", storage, sizes=[8, 64])
    [edge] = [row.shape["m"] for row in card.rows() if row.edge and row.config == {"id": 1}]
    card.script(KERNELS | {1: KERNELS[1] | {"wrong_at": [edge]}})
    host = card if redo else card.other_host("new")

    with host.tune_apart("--storage", storage, *["--redo"] * redo, sizes=[64] if redo else [8, 64]) as process:
        assert process.wait() == 0

    assert host.winners().get(edge) != 1
    assert host.run("check").status == 0


def test_a_database_with_no_encoding_will_do(card, server):
    server.psql("CREATE DATABASE plain ENCODING 'SQL_ASCII' TEMPLATE template0 LC_COLLATE 'C' LC_CTYPE 'C'")

    card.tune("--storage", server.url("plain"))

    assert stored_trials(server, server.url("plain")) == 3


def test_a_bad_url_gets_one_message_that_keeps_the_password_to_itself(card, server, storage):
    server.psql(f"CREATE USER guest PASSWORD '{PASSWORD}'; REVOKE CREATE ON SCHEMA public FROM PUBLIC", storage)
    name = storage.rpartition("/")[2]
    for url, words in [
        ("sqlite:///trials.db", "takes a PostgreSQL URL"),
        (storage.partition("://")[2], "takes a PostgreSQL URL"),
        (server.url(name, password=f"{PASSWORD}%zz"), "cannot be read"),
        (server.url(name, password=f"x@{PASSWORD}"), "an @ out of place"),
        (server.url(name, password=f"{PASSWORD}/x"), "an @ out of place"),
        (server.url(name, password=f"{PASSWORD}2"), "password authentication failed"),
        (f"postgresql://127.0.0.1:{PASSWORD}/{name}", "is not a number"),
        (storage.replace("127.0.0.1", "127.0.0..1"), "cannot use the database"),
        (server.url("missing"), 'database "missing" does not exist'),
        (server.url(name, user="guest"), "permission denied"),
    ]:
        outcome = card.run("tune", "--storage", url, sizes=[TOP])

        assert (outcome.status, outcome.stderr.count("\n"), card.log("start")) == (2, 1, [])
        assert words in outcome.stderr
        assert PASSWORD not in outcome.stderr


@pytest.mark.slow
def test_four_workers_run_three_times_the_trials_a_second_of_one(card, server):
    """From the first trial to the last. A trial sleeps, so that the workers do not compete for cores."""
    sizes, rates = [2**power for power in range(3, 14)], {}
    card.write_space(range(1, 17))
    card.tune(sizes=sizes)  # compiles
    card.script({}, trial_s=0.25)
    for count in (1, 4):
        card.clear_log()
        work([card.other_host(f"{host} of {count}") for host in range(count)], server.new_database(), sizes)
        assert card.trials() == list(itertools.product([*sizes, TOP], range(1, 17)))
        times = [entry["at"] for entry in card.log("trial")]
        rates[count] = len(times) / (max(times) - min(times))

    print(rates)
    assert rates[4] >= 3 * rates[1]
