"""The gate on what attention brings: infinities, integers, fp8, options, and tensors of any rank and order."""

from types import SimpleNamespace

import pytest
import torch

from autotune.measure import gate
from autotune.ops.problem import Expected

ANSWER = torch.tensor([[2.0, -torch.inf], [3.0, 6.0]])


def inputs(shape, device):
    return {
        "weight": torch.randn(2, 8, 4).mT,
        "cache": torch.randn(3, 4, 32).to(torch.float8_e4m3fn)[::2, :, :16],
        "lengths": torch.tensor([1, 2], dtype=torch.int32),
        "scale": torch.tensor(0.5),
        "bound": 7,
    }


CASE = SimpleNamespace(
    KEEP_LAYOUT=["cache"],
    inputs=inputs,
    outputs=lambda shape, device: {"lse": torch.empty(2, 2)},
    expected=lambda inputs: {"lse": Expected(ANSWER, ANSWER.abs() / 10)},
    as_served=lambda function: function,
)


def verify(change, gaps=False):
    return gate.verify(CASE, lambda lse, **given: change(lse.copy_(ANSWER), given), {}, "cpu", gaps=gaps)


@pytest.mark.parametrize(("gaps", "weight_strides"), [(False, (32, 1, 4)), (True, (64, 1, 8))])
def test_inputs_keep_their_order_of_strides_and_options_pass_through(gaps, weight_strides):
    seen = {}

    assert verify(lambda lse, given: seen.update(given), gaps) == 0
    assert (seen["weight"].stride(), seen["cache"].stride()) == (weight_strides, (256, 32, 1))
    assert (seen["lengths"].tolist(), seen["scale"].item(), seen["bound"]) == ([1, 2], 0.5, 7)


def test_an_infinity_that_is_met_adds_nothing_to_the_error():
    assert verify(lambda lse, _: lse[1, 1].add_(0.07)) == pytest.approx(0.01, 1e-3)


@pytest.mark.parametrize("value", [-3e38, torch.inf, torch.nan])
def test_an_infinity_must_be_met_exactly(value):
    with pytest.raises(gate.Wrong, match=r"lse\[0, 1\] is .*, not -inf"):
        verify(lambda lse, _: lse[0, 1].fill_(value))


@pytest.mark.parametrize("name", ["weight", "cache", "lengths", "scale"])
def test_a_change_to_any_kind_of_input_shows(name):
    with pytest.raises(gate.Wrong, match=f"changed its input {name}"):
        verify(lambda lse, given: gate.poison(given[name]))
