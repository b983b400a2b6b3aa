"""Kills at random moments and a full disk cost no finished trial, and the job completes when it is run again."""

import itertools
import json
import random
import shutil
import subprocess
import time

import pytest

from tests.fake_gpu.card import TOP, is_alive, wait_until

SIZES, IDS = [8, 16, 32, 64, 128, 256, 512, 1024], range(1, 9)
KERNELS = {1: {"us": 5.0, "per_m": 0.1}, 2: {"us": 9.4}}
EVERY_TRIAL = list(itertools.product([*SIZES, TOP], IDS))
IN_TRITON = """import triton
import triton.language as tl

@triton.jit
def multiply(out):
    tl.store(out, {{ id }})
"""

# Runs the rest of its arguments with a small disk over a folder, and keeps what they leave on it.
ON_SMALL_DISK = """
folder=$1 size=$2; shift 2
cp -a "$folder" "$folder.kept"; mount -t tmpfs -o "size=$size" none "$folder"; cp -a "$folder.kept/." "$folder"
"$@"; status=$?
cp -a "$folder/." "$folder.kept"; umount "$folder"; cp -a "$folder.kept/." "$folder"; rm -r "$folder.kept"
exit $status
"""


@pytest.fixture
def undisturbed(card):
    """The table of a run to which nothing happens."""
    card.write_space(IDS)
    card.script(KERNELS)
    host = card.other_host("undisturbed")
    with host.tune_apart(sizes=SIZES) as process:
        assert process.wait() == 0
    card.clear_log()
    return host.table.read_text()


@pytest.fixture
def small_disk():
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"], check=False).returncode:
        pytest.skip("needs unshare, to mount a small disk")
    return lambda folder, size: ["unshare", "-rm", "sh", "-c", ON_SMALL_DISK, "sh", str(folder), size]


def finish(card):
    """Gives the trials of the whole job, with repeats."""
    with card.tune_apart(sizes=SIZES) as process:
        assert process.wait() == 0, process.stderr.read()
    return card.trials()


def test_twenty_kills_at_random_moments(card, undisturbed):
    card.script(KERNELS, trial_s=0.06)  # so that no machine finishes before the last kill
    draw, cut_short = random.Random(0), []
    for _ in range(20):
        before = len(card.log("trial"))
        with card.tune_apart(sizes=SIZES) as process:
            wait_until(lambda before=before: len(card.log("trial")) > before)
            time.sleep(draw.uniform(0, 0.3))
            assert process.poll() is None, "the job is too short for twenty kills"
        wait_until(lambda: not is_alive(card.log("trial")[-1]["pid"]))  # it may still begin the trial that it was sent
        cut_short += [(entry["m"], int(entry["kernel"][-1])) for entry in card.log("trial")[-1:]]
        card.rows()  # loads
    assert len(set(cut_short)) > 5

    trials = finish(card)

    assert sorted(set(trials)) == EVERY_TRIAL
    assert all(trials.count(trial) <= 1 + cut_short.count(trial) for trial in trials)
    assert card.table.read_text() == undisturbed


@pytest.mark.parametrize(("full", "size"), [("results", "8k"), ("cache", "20k")])
def test_a_full_disk(card, undisturbed, small_disk, full, size):
    card.results.mkdir()
    with card.tune_apart(sizes=SIZES, launcher=small_disk(getattr(card, full), size)) as process:
        stderr = process.communicate(timeout=60)[1]

    assert (process.returncode, "Traceback" in stderr) == (2, False)
    assert stderr.splitlines()[-1].startswith(f"error: {getattr(card, full)}/")
    assert "No space left on device" in stderr.splitlines()[-1]
    assert 0 < len(card.rows()) < len(json.loads(undisturbed)["rows"])

    trials = finish(card)

    assert sorted(set(trials)) == EVERY_TRIAL
    assert len(trials) <= len(EVERY_TRIAL) + 1  # the one that could not be written
    assert card.table.read_text() == undisturbed


def test_a_compiler_that_runs_out_of_disk_is_not_held_against_its_kernel(card, small_disk, tmp_path):
    card.write_space([1])
    card.space.write_text(card.space.read_text().replace("toy.cu.j2", "toy.py.j2"))
    card.space.with_name("toy.py.j2").write_text(IN_TRITON)
    (scratch := tmp_path / "scratch").mkdir()
    with card.tune_apart(launcher=small_disk(scratch, "12k"), TMPDIR=str(scratch)) as process:
        stderr = process.communicate(timeout=60)[1]

    assert (process.returncode, "No space left on device" in stderr) == (2, True)
    assert stderr.splitlines()[-1].startswith(f"error: {scratch}")
    card.tune()
    assert card.tried() == [1]
