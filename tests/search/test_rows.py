"""Who gets a row, and which range it is verified over."""

import json
import shutil

import pytest

from autotune.search import tuner
from tests.fake_gpu.card import TOP


def assert_verified_at_both_ends(card):
    seen = {(entry["kernel"], entry["m"], entry["dtype"]) for entry in card.log("verify")}
    low = 1
    for row, winner in zip(card.rows(), card.winners().values(), strict=True):
        name, m = winner if winner == "cublas" else f"toy.id{winner}", row.shape["m"]
        assert {(name, size, dtype) for size in (low, m) for dtype in ("bf16", "fp16")} <= seen
        low = low if row.edge else m + 1


@pytest.mark.parametrize("bug", [{"wrong_at": [1, 17]}, {"wrong_in": "fp16"}, {"fault": "race"}], ids=str)
def test_a_leader_that_fails_anywhere_in_its_range_loses_the_row(card, bug):
    card.script({1: {"us": 5.0, **bug}, 2: {"us": 10.0}})

    card.tune(sizes=[16])

    assert card.winners() == {16: 2, TOP: 2}
    assert_verified_at_both_ends(card)


def test_wrong_finalists_do_not_crowd_out_a_right_runner_up(card):
    card.write_space(range(1, 9))
    card.script({i: {"us": 5.0, "wrong_in": "fp16"} for i in range(1, 8)} | {8: {"us": 10.0}})

    card.tune()

    assert card.winners() == {TOP: 8}


@pytest.mark.parametrize(("challenger_us", "winner"), [(9.97, 1), (9.8, 2)])
def test_a_challenger_takes_a_stored_row_only_by_more_than_the_spread(card, challenger_us, winner):
    card.write_space([1])
    card.script({1: {"us": 10.0}, 2: {"us": challenger_us}})
    card.tune()
    card.write_space([1, 2])

    card.tune()

    assert (card.tried(), card.winners()) == ([1, 2], {TOP: winner})


@pytest.mark.parametrize(
    ("challenger_us", "flags", "winner"), [(9.8, [], 1), (9.6, [], 2), (9.8, ["--redo"], 2)], ids=["2%", "4%", "redo"]
)
def test_the_same_search_on_another_card_of_the_model_moves_a_row_only_for_a_clear_gain(
    card, challenger_us, flags, winner
):
    card.script({1: {"us": 10.0}, 2: {"us": 10.2}, 3: {"us": 30.0}})
    card.tune()
    shutil.rmtree(card.cache / "studies")
    card.script({1: {"us": 10.0}, 2: {"us": challenger_us}, 3: {"us": 30.0}})

    card.tune(*flags)

    assert (sorted(card.tried()), card.winners()) == ([1, 2, 3], {TOP: winner})


@pytest.mark.parametrize("keys", [{"constraints": {"whole": "6 % id == 0"}}, {"derived": {"part": "6 // id"}}], ids=str)
def test_a_stored_row_with_an_impossible_knob_is_replaced(card, keys):
    card.write_space([1], **keys)
    card.script({1: {"us": 10.0}})
    card.tune()
    table = json.loads(card.table.read_text())
    table["rows"][0]["config"]["id"] = 0
    card.table.write_text(json.dumps(table))

    card.tune("--redo")

    assert card.winners() == {TOP: 1}


def test_a_stored_kernel_yields_to_a_vendor_that_is_at_all_faster(card):
    card.script({1: {"us": 19.0}, 2: {"us": 30.0}, 3: {"us": 30.0}})
    card.tune()
    shutil.rmtree(card.cache / "studies")
    card.script({1: {"us": 20.4}, 2: {"us": 30.0}, 3: {"us": 30.0}})

    card.tune()

    assert card.winners() == {TOP: "cublas"}


def test_the_same_search_with_the_same_winners_leaves_the_edges(card):
    card.script({1: {"us": 5.0, "per_m": 0.1}, 2: {"us": 9.4}})
    card.tune(sizes=[16, 64])
    before = card.winners()
    shutil.rmtree(card.cache / "studies")
    card.script({1: {"us": 5.0, "per_m": 0.1}, 2: {"us": 9.0}})

    card.tune(sizes=[16, 64])
    assert card.tried() and card.winners() == before

    card.tune("--redo", sizes=[64])
    assert card.winners().keys() != before.keys()


def test_a_tie_with_the_vendor_goes_to_the_vendor(card):
    card.script({1: {"us": 19.98}})

    card.tune()

    assert card.winners() == {TOP: "cublas"}


def test_the_top_row_of_a_cut_off_table_is_right_for_the_sizes_that_have_no_row_yet(card, monkeypatch):
    def interrupt_below_the_top(space, shape, *rest):
        if shape["m"] < TOP:
            raise KeyboardInterrupt
        run_trials(space, shape, *rest)

    run_trials = tuner.run_trials
    monkeypatch.setattr(tuner, "run_trials", interrupt_below_the_top)
    card.script({1: {"us": 5.0, "wrong_at": [1]}, 2: {"us": 10.0}})

    assert card.run("tune", sizes=[16]).status == 130

    assert card.winners() == {TOP: 2}
    assert_verified_at_both_ends(card)


def test_a_kernel_that_declines_small_sizes_may_still_have_the_top_row(card):
    card.write_space([1], constraints={"large": "m > 16"})
    card.script({1: {"us": 10.0, "wrong_at": list(range(1, 17))}})

    card.tune(sizes=[16])

    assert card.winners() == {16: "cublas", TOP: 1}


def test_a_shape_that_does_not_fit_is_listed_and_the_others_are_tuned(card):
    card.script({1: {"us": 10.0}}, most_m=100)

    report = card.tune("--json", sizes=[16]).json()

    assert card.winners() == {16: 1}
    assert report["skipped"] == ["qkv_a_gemm at m=16384,n=64,k=128,dtype=bf16 does not fit in the GPU's free memory"]
