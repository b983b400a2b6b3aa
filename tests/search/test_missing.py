"""`tune --missing` keeps the stored rows, whatever the cache holds."""

import shutil

from tests.fake_gpu.card import TOP


def test_only_shapes_with_no_row_are_searched(card):
    card.script({1: {"us": 5.0}})
    card.tune(sizes=[8])
    shutil.rmtree(card.cache / "studies")
    card.script({2: {"us": 1.0}})

    card.tune("--missing", sizes=[8, 64])

    assert card.trials() == [(64, 1), (64, 2), (64, 3)]
    assert card.winners() == {8: 1, 64: 2, TOP: 1}


def test_a_kept_row_gets_the_edges_that_it_lacks(card):
    card.script({1: {"us": 5.0}})
    card.tune(sizes=[8, 64])
    card.table.write_text(card.table.read_text().replace('"edges_measured": true', '"edges_measured": false'))
    card.script({1: {"us": 5.0}, 2: {"us": 1.0, "per_m": 0.1}})

    card.tune("--missing", sizes=[8, 64])

    assert card.trials() == []
    assert {(row.edge, row.config["id"]) for row in card.rows()} == {(False, 1), (True, 2)}


def test_a_row_whose_kernel_is_gone_counts_as_missing(card):
    card.script({1: {"us": 5.0}, 2: {"us": 6.0}})
    card.tune()
    card.table.write_text(card.table.read_text().replace('"toy"', '"gone"'))
    card.script({1: {"us": 6.0}, 2: {"us": 5.0}})
    shutil.rmtree(card.cache / "studies")

    card.tune("--missing")

    assert card.winners() == {TOP: 2}
