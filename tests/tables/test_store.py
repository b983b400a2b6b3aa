import subprocess
import sys

import pytest

from autotune.errors import UserError
from autotune.paths import PACKAGE, SHIPPED_RESULTS
from autotune.tables.store import DEFAULT, Results
from tests.samples import H100, OP, contents, row, table_path, write_results

WRITER = """
import os, signal, sys, time
from pathlib import Path
from autotune.tables.format import Result
from autotune.tables.store import Results
from tests.samples import H100, OP, row

def add(m):
    def change(rows):
        time.sleep(0.01)  # holds a copy that would go out of date without the lock
        return [*rows, Result(**row(m))]
    Results(Path(sys.argv[1])).update(OP, H100, {}, change)
"""


def start_writer(folder, script):
    return subprocess.Popen([sys.executable, "-c", WRITER + script, folder], cwd=PACKAGE.parent)


def sizes(folder):
    return [result.shape["m"] for result in Results(folder).table(OP, H100).rows]


def test_concurrent_writers_lose_no_row(tmp_path):
    writers = [start_writer(tmp_path, f"for m in range({first}, 61, 3): add(m)") for first in (1, 2, 3)]
    assert [writer.wait(60) for writer in writers] == [0, 0, 0]
    assert sizes(tmp_path) == list(range(1, 61))


def test_a_writer_killed_while_saving_leaves_the_table_readable_and_unlocked_and_no_litter(tmp_path):
    write_results(tmp_path, [row(1)])
    assert start_writer(tmp_path, "os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL); add(2)").wait(60) == -9
    assert start_writer(tmp_path, "add(3)").wait(60) == 0
    assert sizes(tmp_path) == [1, 3]
    assert list(table_path(tmp_path).parent.iterdir()) == [table_path(tmp_path)]


def test_a_damaged_table_is_never_overwritten(tmp_path):
    table_path(write_results(tmp_path, [])).write_text('{"rows": [')
    before = contents(tmp_path)
    with pytest.raises(UserError, match="not valid JSON"):
        Results(tmp_path).update(OP, H100, {}, lambda rows: rows)
    assert contents(tmp_path) == before


def test_a_slice_of_a_card_does_not_write_into_the_whole_cards_table(tmp_path):
    with pytest.raises(UserError, match="Use another --results folder"):
        Results(write_results(tmp_path, [row(1)])).update(OP, H100._replace(sms=60), {}, lambda rows: [])
    assert sizes(tmp_path) == [1]


def test_the_shipped_tables_stand_in_only_for_a_default_with_no_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert Results.to_read(None) == Results(SHIPPED_RESULTS, shipped=True)
    with pytest.raises(UserError, match="results is not a folder"):
        Results.to_read("results")
    (DEFAULT / "run1").mkdir(parents=True)
    (DEFAULT / "run1" / "eval.json").write_text("{}")
    assert Results.to_read(None) == Results(SHIPPED_RESULTS, shipped=True)
    assert Results.to_read("results") == Results(DEFAULT)
    write_results(DEFAULT, [row(1)])
    assert Results.to_read(None) == Results(DEFAULT)
    with pytest.raises(UserError, match="is one card's folder"):
        Results.to_read(table_path(DEFAULT).parent)
