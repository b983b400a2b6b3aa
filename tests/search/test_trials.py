"""A bad candidate costs one trial, and never wins."""

import time

import pytest

from tests.fake_gpu.card import TOP


def test_the_fastest_candidate_gets_the_row_with_its_play_off_times(card):
    card.script({1: {"us": 12.0}, 2: {"us": 10.0}, 3: {"us": 11.0}})

    card.tune()

    [row] = card.rows()
    assert (row.variant, row.backend, row.config) == ("toy", "cuda", {"id": 2})
    assert (row.time_us, row.baseline_us, row.floor_us, row.error) == (10.0, 20.0, 1.0, 0.001)
    assert row.edges_measured
    assert card.tried() == [1, 2, 3]


def test_the_budget_bounds_the_trials_and_a_larger_one_adds_only_the_rest(card):
    card.write_space(range(1, 9))
    card.tune("--trials", 3)
    first = card.tried()

    card.tune("--trials", 100)

    assert len(first) == 3
    assert sorted(first + card.tried()) == list(range(1, 9))


def test_fast_and_wrong_never_passes_the_real_gate(card):
    bugs = ["one_wrong_element", "one_nan", "skips_the_last_column", "changes_x", "overflows_in_fp16", "needs_two_rows"]
    card.write_space(range(1, 8))
    card.script({i: {"us": float(i), "bug": bug} for i, bug in enumerate([*bugs, "right"], 1)})
    card.use_rig("gate_rig")

    stderr = card.tune().stderr

    assert card.winners() == {TOP: 7}
    assert all(f"toy.id{i} failed: wrong" in stderr for i in (1, 2, 3, 4))
    assert all(f"toy.id{i} is out" in stderr for i in (5, 6))


def test_no_compile_a_crash_a_fault_and_a_hang_each_cost_one_trial(card):
    card.write_space([99, 1, 2, 3, 4, 5])
    faults = {i: {"us": 1.0, "fault": fault} for i, fault in enumerate(["crash", "raise", "hang"], 1)}
    card.script({**faults, 4: {"us": 10.0}, 5: {"us": 11.0}})
    card.use_rig("rig", limit_s=1)
    start = time.monotonic()

    stderr = card.tune("--trials", 6).stderr

    assert time.monotonic() - start < 60
    assert card.winners() == {TOP: 4}
    assert card.tried() == [1, 2, 3, 4, 5]
    assert len(card.log("start")) == 4
    assert "toy.id99 failed: does not compile" in stderr
    assert "toy.id1 failed: the process died with status -9" in stderr
    assert "toy.id2 failed: RuntimeError: an illegal memory access was encountered (rig.py:" in stderr
    assert "toy.id3 failed: no answer within 1 s" in stderr

    card.table.unlink()
    card.tune()
    assert (card.tried(), card.winners()) == ([], {TOP: 4})


def test_a_broken_gpu_stops_the_run_and_is_held_against_no_candidate(card):
    card.script({key: {"fault": "raise"} for key in (1, 2, 3, "cublas")})

    outcome = card.run("tune", sizes=[TOP])

    assert outcome.status == 2
    assert "even cuBLAS fails" in outcome.stderr
    assert len(card.tried()) == 1
    card.script({})
    card.tune()
    assert card.tried() == [1, 2, 3]


def test_a_full_gpu_skips_the_shape_and_is_held_against_no_candidate(card):
    card.script({key: {"fault": "memory"} for key in (1, 2, 3, "cublas")})

    outcome = card.run("tune", sizes=[TOP])

    assert outcome.status == 2
    assert "does not fit in the GPU's free memory" in outcome.stderr
    card.script({})
    card.tune()
    assert card.tried() == [1, 2, 3]


@pytest.mark.parametrize("vendor", [True, False])
def test_when_every_candidate_is_wrong_only_the_vendor_can_take_the_row(card, vendor):
    card.write_space(vendor=vendor)
    card.script({i: {"us": 1.0, "wrong_in": "bf16"} for i in (1, 2, 3)})

    outcome = card.run("tune", sizes=[TOP])

    assert (outcome.status, card.winners()) == ((0, {TOP: "cublas"}) if vendor else (2, {}))


def test_a_shape_starts_from_its_neighbours_winner(card):
    card.write_space(range(1, 9))
    card.script({6: {"us": 10.0}})
    card.tune()

    card.tune("--trials", 1, sizes=[8])

    assert (card.tried(), card.winners()) == ([6], {8: 6, TOP: 6})
