"""The tuner draws calls between its rows, and adds an edge where the serving kernel loses."""

import json
from types import SimpleNamespace

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from autotune.ops import operation
from autotune.runtime.selection import Catalog, Row, select, takes
from autotune.search.edge_rows import EdgeFinder
from autotune.search.edges import Heat, from_the_top
from autotune.spaces.space import load_space
from autotune.tables.format import Result
from autotune.tables.overlay import groups_of
from autotune.tables.store import Results
from tests.fake_gpu.card import TOP
from tests.fake_gpu.rig import GPU
from tests.search.test_rows import assert_verified_at_both_ends

CROSSING = {1: {"us": 5.0, "per_m": 0.1}, 2: {"us": 9.8}}  # equal at 48


def served_by(card, sizes):
    winners = card.winners()
    return {m: next(one for top, one in winners.items() if top >= m) for m in sizes}


def heats(card):
    return [entry["m"] for entry in card.log("heat")]


def test_the_lower_rows_kernel_serves_as_far_as_it_is_clearly_faster(card):
    card.script(CROSSING)

    card.tune(sizes=[16, 64])

    assert card.winners() == {16: 1, 40: 1, 64: 2, TOP: 2}
    assert [row.edge for row in card.rows()] == [False, True, False, False]
    assert_verified_at_both_ends(card)


def test_a_range_with_no_cliff_gets_few_heats_and_the_first_is_its_least_call(card):
    card.script({1: {"us": 10.0}})

    card.tune(sizes=[64])

    upper = [m for m in heats(card) if m > 64]
    assert card.winners() == {64: 1, TOP: 1} and len(upper) == 4 and upper[0] == 72


def test_a_library_that_is_slow_inside_a_tile_keeps_only_its_end(card):
    card.script({1: {"us": 31.0}, "cublas": {"us": 39.0, "us_at": {"640": 30.0}}})

    card.tune(sizes=[576, 640])

    assert card.winners() == {576: 1, 639: 1, 640: "cublas", TOP: 1}


def test_a_library_that_is_slow_only_in_the_middle_of_a_narrow_range_loses_that_part(card):
    card.script({1: {"us": 32.0}, "cublas": {"us": 30.0, "us_at": {str(m): 39.0 for m in range(600, 624)}}})

    card.tune(sizes=[576, 640])

    served = served_by(card, range(577, 641))
    assert {served[m] for m in range(600, 622)} == {1} and {served[m] for m in range(624, 641)} == {"cublas"}


def test_an_edge_against_a_library_reaches_the_end_of_its_tile(card):
    card.script({1: {"us": 35.0}, "cublas": {"us": 30.0, "us_at": {str(m): 41.0 for m in range(641, 705)}}})

    card.tune(sizes=[640, 768])

    assert card.winners() == {640: "cublas", 704: 1, 768: "cublas", TOP: "cublas"}


def test_the_end_of_a_wave_is_found_in_a_wide_range(card):
    """Kernel 1 wins the row at 512 and kernel 2 that at 4096, where neither has a partial tile."""
    card.write_space([1, 2], vendor=False)
    card.script({1: {"us": 0.0, "per_m": 0.11, "tile": 640}, 2: {"us": 0.0, "per_m": 0.1, "tile": 2048}})

    report = card.tune("--json", sizes=[512, 4096]).json()

    served = served_by(card, (520, 1280, 2000, 2100, 3300))
    assert served == {520: 1, 1280: 1, 2000: 2, 2100: 1, 3300: 2}
    assert report["regrets"]["qkv_a_gemm"]["worst"] <= 0.04


@pytest.mark.parametrize(("estimate", "edges"), [("1", []), ("2 if id == 1 and m == 2304 else 1", [2304])])
def test_a_narrow_cliff_is_found_where_the_estimate_points_to_it(card, estimate, edges):
    card.write_space([1, 2], vendor=False, derived={"estimate": estimate})
    card.script({1: {"us": 10.0, "slow_at": 2304}, 2: {"us": 10.2}})

    card.tune(sizes=[64])

    assert [row.shape["m"] for row in card.rows() if row.edge] == edges


def test_a_finalist_that_won_no_row_can_get_an_edge(card):
    card.script({1: {"us": 10.0, "us_at": {24: 15.0}}, 2: {"us": 11.0}, 3: {"us": 30.0}})

    card.tune(sizes=[16, 64])

    assert card.winners() == {16: 1, 24: 2, 64: 1, TOP: 1}


def test_the_sizes_below_an_edge_go_back_to_the_kernel_that_suits_them(card):
    card.write_space([1])
    card.script({1: {"us": 10.0}, "cublas": {"us": 20.0, "us_at": {40: 5.0, 48: 5.0}}})

    card.tune(sizes=[16, 64])

    assert card.winners() == {16: 1, 32: 1, 48: "cublas", 64: 1, TOP: 1}
    assert_verified_at_both_ends(card)


@pytest.mark.parametrize(
    "rival", [{"us": 10.2, "us_at": {24: 9.7}}, {"us": 10.2, "in_a_heat": 0.5}], ids=["tie", "luck"]
)
def test_a_near_tie_adds_no_row_and_nor_does_a_heat_that_a_race_overrules(card, rival):
    card.script({1: {"us": 10.0}, 2: rival})

    card.tune(sizes=[16, 64])

    assert 24 in heats(card) and card.winners() == {16: 1, 64: 1, TOP: 1}


def test_the_regret_that_is_left_is_reported(card):
    card.script({1: {"us": 10.0}, 2: {"us": 10.2, "us_at": {24: 9.7}}})

    outcome = card.tune(sizes=[16, 64])

    assert f"qkv_a_gemm is 0.0% behind its best rival at the median of {len(heats(card))}" in outcome.stdout
    assert "and 3.1% at worst" in outcome.stdout


@pytest.mark.parametrize("bug", [{"wrong_at": [24]}, {"fault": "heat"}], ids=str)
def test_a_kernel_that_fails_at_a_drawn_call_loses_all_its_range(card, bug):
    card.script({1: {"us": 10.0, **bug}, 2: {"us": 12.0}})

    card.tune(sizes=[16, 64])

    assert card.winners()[64] == 2 and not any(row.edge for row in card.rows())


@pytest.mark.parametrize("wrong_at", [17, 32])
def test_a_rival_that_is_wrong_anywhere_in_the_range_gets_no_edge(card, wrong_at):
    card.script(CROSSING | {1: CROSSING[1] | {"wrong_at": [wrong_at]}})

    card.tune(sizes=[16, 64])

    assert card.winners() == {16: 1, 64: 2, TOP: 2}


def test_a_row_that_turns_out_wrong_and_has_no_rival_is_taken_out(card):
    card.write_space([1], vendor=False)
    card.script({1: {"wrong_at": [24]}})

    outcome = card.run("tune", sizes=[16])

    assert (outcome.status, card.winners()) == (2, {16: 1})
    assert "no candidate for qkv_a_gemm is right from m=17" in outcome.stderr


def test_a_call_whose_gate_runs_out_of_memory_costs_no_kernel_its_row(card):
    card.script(CROSSING, gate_full_at=[24])

    card.tune(sizes=[16, 64])

    assert 24 in heats(card) and card.winners() == {16: 1, 40: 1, 64: 2, TOP: 2}


LIMITS = st.tuples(*[st.integers(1, 4)] * 3).map(lambda sizes: dict(zip("abc", sizes, strict=True)))


@given(LIMITS, LIMITS, LIMITS)
@example(dict(a=4, b=2, c=4), dict(a=1, b=2, c=3), dict(a=1, b=3, c=1))
def test_an_edge_takes_no_call_that_was_decided_before_it(searched, one, other):
    earlier, later = from_the_top([Heat({}, one, {}), Heat({}, other, {})], searched)
    assert one == other or not takes(Row(later.sizes, "", searched), Row(searched, ""), earlier.sizes)


def test_a_new_row_replaces_the_edges_in_its_range(card):
    card.script(CROSSING)
    card.tune(sizes=[16, 64])

    card.tune(sizes=[44])

    assert card.winners() == {16: 1, 44: 1, 64: 2, TOP: 2}


def test_the_edges_of_a_table_from_before_they_were_measured_are_added_with_no_search(card):
    card.script(CROSSING)
    card.tune(sizes=[16, 64])
    table = json.loads(card.table.read_text())
    table["rows"] = [row | {"edges_measured": False} for row in table["rows"] if not row["edge"]]
    card.table.write_text(json.dumps(table))

    card.tune(sizes=[16, 64])
    assert not card.tried() and card.winners() == {16: 1, 40: 1, 64: 2, TOP: 2}

    card.tune(sizes=[16, 64])
    assert not heats(card)


def test_an_edge_on_several_axes_takes_only_calls_of_its_own_row(card):
    """The scripted time follows the batch."""
    op = operation("mla_decode")
    card.write_space([1, 2], vendor=False, op=op.name)
    card.script(CROSSING)

    outcome = card.run("tune", op.name, *(f"--shape=heads=16,q_len=1,batch={b},kv_len=8192" for b in (8, 256)))

    assert outcome.status == 0, outcome.stderr
    table = Results(card.results).table(op, GPU)
    catalog = Catalog({GPU: groups_of(op, table, lambda row, *_: str(row.config["id"]))}, {})

    def served(batch, kv_len):
        shape = op.checked_shape(dict(heads=16, q_len=1, batch=batch, kv_len=kv_len), "a test")
        choice = select(catalog, op.signature, op.signature.dense_call(**shape), GPU, lambda kernel: None)
        return choice.kernel, (choice.found.row.within or choice.found.row.up_to)["batch"]

    for kv_len in (600, 163840):
        assert [served(batch, kv_len) for batch in (8, 12, 100, 999)] == [("1", 8), ("1", 256), ("2", 256), ("2", 256)]
    assert 2 <= sum(row.edge for row in table.rows) <= 8


def test_no_call_is_drawn_for_a_row_that_the_lenders_rows_would_take():
    def row(k, kv_len):
        return Result({"tokens": 8, "kv_len": kv_len, "k": k}, "graded", "cuda", {}, 1, 1, 1)

    def widest(*stored):
        finder = EdgeFinder(SimpleNamespace(space=load_space(operation("topk_indices"))), None, None, None, 0, 1, [])
        return max(call["kv_len"] for call in finder._calls(stored[0], stored))

    assert (widest(row(512, 8192)), widest(row(512, 8192), row(2048, 8192), row(2048, 1 << 20))) == (131072, 8192)
