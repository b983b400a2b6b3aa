"""Who gets a row, and which range it is verified over."""

import json
import shutil

import pytest

from autotune.search import tuner
from tests.fake_gpu.card import TOP


def assert_verified_at_both_ends(card):
    seen = {(entry["kernel"], entry["m"], entry["dtype"]) for entry in card.log("verify")}
    low = 1
    for m, winner in card.winners().items():
        name = winner if winner == "cublas" else f"toy.id{winner}"
        assert {(name, size, dtype) for size in (low, m) for dtype in ("bf16", "fp16")} <= seen
        low = m + 1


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


def test_the_lower_rows_kernel_serves_up_to_the_measured_crossover(card):
    card.script({1: {"us": 5.0, "per_m": 0.1}, 2: {"us": 9.4}})  # equal at 44

    card.tune(sizes=[16, 64])

    assert card.winners() == {16: 1, 40: 1, 64: 2, TOP: 2}
    assert [row.edge for row in card.rows()] == [False, True, False, False]
    assert_verified_at_both_ends(card)


def test_no_size_goes_to_a_kernel_that_is_slower_than_the_vendors(card):
    card.script({1: {"us": 15.0}, "cublas": {"us": 4.0, "per_m": 0.25}})  # equal at 44

    card.tune(sizes=[16, 64])

    assert card.winners() == {16: "cublas", 43: "cublas", 64: 1, TOP: 1}
    assert_verified_at_both_ends(card)


def test_a_row_that_is_wrong_just_above_an_edge_goes_to_another_kernel(card):
    card.script({1: {"us": 5.0, "per_m": 0.1}, 2: {"us": 9.4, "wrong_at": [41]}})

    card.tune(sizes=[16, 64])

    assert card.winners() == {16: 1, 64: 1, TOP: 2}
    assert_verified_at_both_ends(card)


def test_a_row_that_turns_out_wrong_and_has_no_rival_is_taken_out(card):
    card.write_space([1], vendor=False)
    card.script({1: {"wrong_at": [17]}})
    card.tune()

    outcome = card.run("tune", sizes=[16])

    assert (outcome.status, card.winners()) == (2, {16: 1})
    assert "no candidate for qkv_a_gemm is right from m=17" in outcome.stderr


def test_a_new_row_replaces_the_edges_around_it(card):
    card.script({1: {"us": 5.0, "per_m": 0.1}, 2: {"us": 9.4}})
    card.tune(sizes=[16, 64])
    card.script({1: {"us": 5.0, "per_m": 0.1}, 2: {"us": 10.2}})  # now equal at 52

    card.tune(sizes=[32])

    assert card.winners() == {16: 1, 32: 1, 48: 1, 64: 2, TOP: 2}


def test_a_shape_that_does_not_fit_is_listed_and_the_others_are_tuned(card):
    card.script({1: {"us": 10.0}}, most_m=100)

    report = card.tune("--json", sizes=[16]).json()

    assert card.winners() == {16: 1}
    assert report["skipped"] == ["qkv_a_gemm at m=16384,n=64,k=128,dtype=bf16 does not fit in the GPU's free memory"]


@pytest.mark.parametrize(
    ("good_sizes", "edges"),
    [
        ([37], {36: 1, 37: "cublas"}),
        ([21, 22, 50], {20: 1, 22: "cublas", 49: 1, 50: "cublas"}),
        ([2], {1: 1, 2: "cublas"}),
    ],
)
def test_the_vendor_gets_the_odd_sizes_at_which_it_is_faster(card, good_sizes, edges):
    card.write_space([1])
    card.script({1: {"us": 10.0}, "cublas": {"us": 20.0, "us_at": dict.fromkeys(good_sizes, 9.0)}})

    card.tune(sizes=[64])

    assert card.winners() == {**edges, 64: 1, TOP: 1}
    assert_verified_at_both_ends(card)


def test_a_kernel_that_is_wrong_at_one_size_inside_its_range_loses_all_of_it(card):
    card.write_space([1])
    card.script({1: {"us": 10.0, "wrong_at": [41]}})

    card.tune(sizes=[64])

    assert card.winners() == {64: "cublas", TOP: 1}


def test_a_narrow_runner_up_gets_the_sizes_at_which_the_vendor_is_slow(card):
    card.write_space([1])
    card.script({1: {"us": 21.0}, "cublas": {"us": 20.0, "us_at": dict.fromkeys([*range(9, 30), 50], 30.0)}})

    card.tune(sizes=[64])

    assert card.winners() == {8: "cublas", 29: 1, 49: "cublas", 50: 1, 64: "cublas", TOP: "cublas"}
    assert [row.shape["m"] for row in card.rows() if not row.edge] == [64, TOP]
    assert_verified_at_both_ends(card)


def test_a_runner_up_that_is_wrong_at_one_size_gets_none(card):
    card.write_space([1])
    card.script({1: {"us": 21.0, "wrong_at": [5]}, "cublas": {"us": 20.0, "us_at": {50: 30.0}}})

    card.tune(sizes=[64])

    assert card.winners() == {64: "cublas", TOP: "cublas"}


@pytest.mark.parametrize(
    ("vendor", "winners"),
    [
        ({"us": 40.0, "us_at": {42: 29.7}}, {41: 1, 42: "cublas", 64: 1, TOP: 1}),
        ({"us": 28.0, "us_at": {42: 32.0}}, {64: "cublas", TOP: "cublas"}),
    ],
    ids=["our row", "the vendor's row"],
)
def test_a_duel_that_flatters_our_kernel_is_overruled_by_a_race(card, vendor, winners):
    card.write_space([1])
    card.script({1: {"us": 30.0, "in_a_duel": 0.975}, "cublas": vendor})

    card.tune(sizes=[64])

    assert card.winners() == winners
    assert {race["m"] for race in card.log("race")} <= {1, 41, 42, 64, 65, TOP}
