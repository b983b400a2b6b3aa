"""Tuning, checking and timing an operation with a derived axis, two more, and no library, on the scripted GPU."""

import pytest

from autotune.ops import operation
from autotune.tables.store import Results
from tests.fake_gpu.rig import GPU

DECODE = operation("mla_decode")
SIZES = "heads", "q_len", "batch", "kv_len"


@pytest.fixture
def card(card):
    card.write_space([1, 2], vendor=False, op=DECODE.name)
    card.script({1: {"us": 10.0, "per_m": 1.0}, 2: {"us": 30.0}})
    return card


def tune(card, *shapes):
    return card.tune(*(f"--shape={shape}" for shape in shapes), sizes=())


def winners(card):
    rows = Results(card.results).table(DECODE, GPU).rows
    return {tuple(row.shape[name] for name in SIZES): row.config["id"] for row in rows if not row.edge}


def places(entries):
    return [(entry["heads"] * entry["q_len"], entry["batch"], entry["kv_len"]) for entry in entries]


def test_one_shape_brings_the_top_of_each_trailing_axis_and_the_tops_come_first(card):
    tune(card, "heads=16,batch=4,kv_len=1024")

    assert winners(card) == {(16, 1, 4, 1024): 1, (16, 1, 4, 131072): 1, (16, 1, 256, 131072): 2}
    assert places(card.log("race"))[:3] == [(16, 256, 131072), (16, 4, 131072), (16, 4, 1024)]
    assert {row.baseline_us for row in Results(card.results).table(DECODE, GPU).rows} == {50.0}  # the fallback's
    larger = card.run("show", "--json", "--shape=heads=16,batch=64,kv_len=512").json()
    assert [answer["kernel"] for answer in larger] == ["toy.id2"]


def test_shapes_with_equal_axes_are_one_row_in_one_run_or_two(card):
    tune(card, "heads=16,q_len=2,batch=256,kv_len=131072", "heads=32,batch=256,kv_len=131072")
    assert list(winners(card)) == [(16, 2, 256, 131072)]

    tune(card, "heads=32,batch=256,kv_len=131072")
    assert list(winners(card)) == [(32, 1, 256, 131072)]


def test_a_winner_is_verified_at_the_low_corner_of_its_range_and_only_in_its_own_family(card):
    tune(card, "heads=16,batch=256,kv_len=131072", "heads=64,batch=4,kv_len=1024")

    assert card.run("check").status == 0
    lows = {place for place in places(card.log("verify")) if place[0] not in (16, 64)}
    assert lows == {(1, 1, 1), (17, 1, 1), (17, 1, 1025), (17, 5, 1)}
    assert {entry["kv_dtype"] for entry in card.log("verify")} == {"bf16", "fp16"}


def test_the_low_end_of_a_wide_range_is_the_least_call_that_the_kernel_takes(card):
    card.script({1: {"us": 10.0}})
    tune(card, "heads=16,batch=256,kv_len=131072")
    card.write_space([1, 2], vendor=False, op=DECODE.name, constraints={"long": "kv_len > 100000"})

    assert card.run("check", "--allow-stale").status == 0
    assert {entry["kv_len"] for entry in card.log("verify")} == {100001, 131072}


@pytest.mark.parametrize(("constraints", "winner"), [({}, 1), ({"paged": "id == 1 or page_size > 1"}, 2)])
def test_a_kernel_must_be_right_at_the_other_page_sizes_that_it_takes(card, constraints, winner):
    card.write_space([1, 2], vendor=False, op=DECODE.name, constraints=constraints)
    card.script({1: {"us": 40.0}, 2: {"us": 30.0, "wrong_with": {"page_size": 1}}})

    tune(card, "heads=16,batch=256,kv_len=131072")

    assert list(winners(card).values()) == [winner]


def test_another_page_size_borrows_the_rows_with_no_warning_but_an_fp8_cache_does_not(card):
    tune(card, "heads=16,batch=256,kv_len=131072")

    borrowed, untuned = (
        card.run("show", f"--shape=heads=8,q_len=2,batch=200,kv_len=9,{more}").stdout
        for more in ("page_size=16,dtype=fp16", "kv_dtype=fp8")
    )

    assert "toy.id2" in borrowed and "borrows the rows of page_size=64" in borrowed and "warning" not in borrowed
    assert "`tilefit tune mla_decode --shape heads=8,page_size=64,dtype=bf16,kv_dtype=fp8`" in untuned


def test_with_no_library_the_fallback_shows_that_the_gpu_is_at_fault(card):
    card.script({}, fault="crash")

    outcome = card.run("tune", "--shape=heads=16,batch=256,kv_len=131072")

    assert (outcome.status, card.results.exists()) == (2, False)
    assert "even portable fails" in outcome.stderr


def test_a_page_size_with_a_few_rows_of_its_own_still_borrows_the_rest(card):
    tune(card, "heads=16,batch=1,kv_len=131072", "heads=128,batch=1,kv_len=131072")
    tune(card, "heads=16,batch=1,kv_len=131072,page_size=1")

    few, many = (
        card.run("show", "--json", f"--shape=heads={heads},batch=1,kv_len=512,page_size=1").json()[0]["row"]["shape"]
        for heads in (16, 128)
    )

    assert [(row["heads"], row["page_size"]) for row in (few, many)] == [(16, 1), (128, 64)]


def test_a_neighbours_kernel_takes_no_row_that_the_heuristics_keep_it_from(card):
    card.write_space([1, 2], vendor=False, op=DECODE.name, heuristics={"short": "id == 2 or kv_len <= 1024"})
    card.script({1: {"us": 10.0}, 2: {"us": 30.0}})

    tune(card, "heads=16,batch=256,kv_len=1024", "heads=16,batch=256,kv_len=8192")

    assert winners(card) == {(16, 1, 256, 1024): 1, (16, 1, 256, 8192): 2, (16, 1, 256, 131072): 2}
    assert all(row.shape["kv_len"] <= 1024 for row in Results(card.results).table(DECODE, GPU).rows if row.edge)


def test_naming_only_the_heads_plans_several_query_tokens_too(cli):
    planned = cli("tune", "mla_decode", "--shape=heads=16", "--dry-run", "--json").json()

    assert {row["shape"]["q_len"] for row in planned} >= {1, 2, 512}
