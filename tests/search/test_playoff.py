"""Who takes a row, given the play-off's times."""

import pytest

from autotune.measure.reports import Timing
from autotune.search.playoff import pick


@pytest.mark.parametrize(
    ("stored", "challenger", "winner"),
    [
        (Timing(10.03, 0.01, 10.0), Timing(10.0, 0.01, 10.0), "stored"),
        (Timing(10.08, 0.01, 10.08), Timing(10.0, 0.01, 10.0), "challenger"),
        (Timing(10.2, 0.01, 10.2), Timing(10.0, 0.3, 10.0), "stored"),
        (Timing(10.0, 0.01, 10.0), Timing(10.05, 0.01, 9.0), "challenger"),
        (Timing(10.0, 0.01, 10.0), Timing(10.15, 0.01, 5.0), "stored"),
        (Timing(10.0, 0.01, 12.7), Timing(10.8, 0.01, 10.5), "challenger"),
    ],
    ids=["tie", "clear-win", "within-the-spread", "better-chained", "chained-never-buys-over-1%", "slower-chained"],
)
def test_who_wins(stored, challenger, winner):
    assert pick({"challenger": challenger, "stored": stored}, ["stored"]) == winner
