import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from autotune.errors import UserError
from autotune.ops import operation
from autotune.process import Child, ChildFailed
from tests.fake_gpu.card import children, is_alive, wait_until

LIMIT_S = 60


@pytest.fixture
def child():
    child = Child()
    yield child
    child.stop()


def test_calls_share_one_other_process(child):
    assert not child.started
    assert child.call(LIMIT_S, divmod, 7, 2) == (3, 1)
    assert child.call(LIMIT_S, os.getpid) == child.call(LIMIT_S, os.getpid) != os.getpid()


@pytest.mark.parametrize(
    ("limit_s", "call", "message"),
    [
        (LIMIT_S, (divmod, 1, 0), "^ZeroDivisionError: "),
        (LIMIT_S, (os._exit, 3), "^the process died with status 3$"),
        (0.2, (time.sleep, 600), "^no answer within 0.2 s$"),
    ],
    ids=["raises", "dies", "hangs"],
)
def test_a_failure_ends_the_process_and_the_next_call_gets_a_new_one(child, limit_s, call, message):
    first = child.call(LIMIT_S, os.getpid)

    with pytest.raises(ChildFailed, match=message):
        child.call(limit_s, *call)

    assert not is_alive(first)
    assert child.call(LIMIT_S, os.getpid) != first


def test_errors_that_a_user_can_put_right_keep_their_type(child, tmp_path):
    with pytest.raises(UserError, match="unknown operation 'nope'"):
        child.call(LIMIT_S, operation, "nope")
    with pytest.raises(FileNotFoundError) as raised:
        child.call(LIMIT_S, os.stat, str(tmp_path / "missing"))
    assert raised.value.filename == str(tmp_path / "missing")


def test_printing_does_not_reach_the_parents_stdout(child, capfd):
    assert child.call(LIMIT_S, os.write, 1, b"noise") == 5
    assert capfd.readouterr().out == ""


def test_the_parent_works_while_the_child_does(child, tmp_path):
    made, seen = tmp_path / "made", []

    child.call(LIMIT_S, Path.touch, made, meanwhile=lambda: seen.append(wait_until(made.exists)))

    assert len(seen) == 1


def test_a_time_out_also_ends_what_the_child_started(child):
    pid, started = child.call(LIMIT_S, os.getpid), []

    def find():
        wait_until(lambda: children(pid))
        started.extend(children(pid))

    with pytest.raises(ChildFailed):
        child.call(0.1, subprocess.call, ["sleep", "600"], meanwhile=find)

    wait_until(lambda: not is_alive(started[0]), limit_s=10)


def test_a_busy_child_ends_with_a_killed_parent():
    program = (
        "import os, time; from autotune.process import Child; child = Child(); pid = child.call(60, os.getpid);"
        "child.call(600, time.sleep, 600, meanwhile=lambda: print(pid, flush=True))"
    )
    with subprocess.Popen(
        [sys.executable, "-c", program], cwd=Path(__file__).parents[1], stdout=subprocess.PIPE
    ) as parent:
        pid = int(parent.stdout.readline())
        was_alive = is_alive(pid)
        parent.kill()

    assert was_alive
    wait_until(lambda: not is_alive(pid), limit_s=10)
