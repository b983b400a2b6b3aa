"""A peer enters the race only if it is installed, serves the call and is right."""

import pytest
import torch

from autotune.bench.peers import Peer
from autotune.bench.rivals import enter, error_of
from autotune.ops.problem import Expected

SETS = [{"x": torch.full((2, 2), float(value))} for value in (1, 2, 3)]
ANSWER = Expected(SETS[0]["x"], 0)


@pytest.mark.parametrize(
    ("module", "prepare", "status", "detail"),
    [
        ("absent_peer", lambda x: lambda: x, "missing", "not installed; install wheel in an environment apart"),
        ("torch", lambda x: None, "declined", "does not serve"),
        ("torch", lambda x: lambda: x[9], "failed", "IndexError: index 9"),
        ("torch", lambda x: lambda: 1.5 * x, "wrong", "error is 0.5"),
        ("torch", lambda x: lambda: x * torch.nan, "wrong", "error is nan"),
    ],
)
def test_a_peer_that_cannot_race_says_why(module, prepare, status, detail):
    result, calls = enter(Peer("rival", "wheel", prepare, module), SETS, ANSWER)

    assert (result.status, calls) == (status, [])
    assert detail in result.detail


def test_indices_count_in_any_order_and_junk_does_not_count():
    assert error_of(torch.tensor([[9, 2, 5, 7]]), Expected(torch.tensor([[2.0, 5, 9, 11]]), 0)) == 0.25
    junk = torch.tensor([False, True])
    assert error_of(torch.tensor([3.0, torch.nan]), Expected(torch.tensor([2.0, 0]), 0, junk)) == 0.5


def test_a_right_peer_has_a_call_for_each_set():
    result, calls = enter(Peer("rival", "wheel", lambda x: lambda: 1.01 * x.flatten(), "torch"), SETS, ANSWER)

    assert (result.status, result.error) == ("timed", pytest.approx(0.01, 1e-3))
    assert [round(call()[0].item()) for call in calls] == [1, 2, 3]
