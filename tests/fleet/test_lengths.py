"""`tune --storage` with --lengths."""

import json

import pytest

from tests.cli.test_lengths import WIDE


def test_hosts_share_only_the_searches_of_the_same_lengths(card, storage):
    card.use_rig("formless_rig")
    card.write_space(op="topk_indices", vendor=False)
    card.script({1: {"us_with": {"100+500": 5.0}}, 2: {"us_with": {"9000": 5.0}}})

    def tuned(host, lengths):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TILEFIT_CACHE", str(host.cache))
            host.tune("topk_indices", WIDE, "--storage", storage, "--lengths", lengths, sizes=())
        [row] = json.loads(host.table.with_stem("topk_indices").read_text())["rows"]
        return row["shape"]["lengths"], row["config"]["id"], len(host.log("trial"))

    assert tuned(card, "100,500") == ("100+500", 1, 3)
    assert tuned(card.other_host("same"), "100,500") == ("100+500", 1, 0)
    assert tuned(card.other_host("other"), "9000") == ("9000", 2, 3)
