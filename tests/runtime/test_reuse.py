"""A call that follows others gives what it would have given first."""

import math
from pathlib import Path

import pytest
import torch

from autotune.codegen.functions import function_of
from autotune.runtime.declare import In, Op, Out, Size
from autotune.runtime.dispatch import Dispatcher
from autotune.runtime.selection import Catalog


def on_the_cpu(**declaration):
    op = Op("mine", tuned=False, **declaration)
    return function_of("mine", {"mine": Dispatcher(op, Catalog({}, {}), Path())}, lambda device: None)


def test_a_derived_size_may_round_a_quotient_up():
    mine = on_the_cpu(
        arguments=dict(x=In("fp32", "n"), out=Out("int32", "blocks")),
        derived=dict(blocks=lambda c: math.ceil(c.n / 128)),
        reference=lambda blocks, out: out.fill_(blocks),
    )
    assert [mine(torch.zeros(n)).tolist() for n in (200, 300, 1, 256)] == [[2, 2], [3, 3, 3], [1], [2, 2]]


def test_a_size_that_has_changed_still_picks_its_form():
    mine = on_the_cpu(
        arguments=dict(x=In("fp32", "n"), bits=Size(), out=Out("dtype", "n")),
        forms=[{"bits": 8, "dtype": "int8"}, {"bits": 32, "dtype": "int32"}],
        reference=lambda x, out: out.copy_(x),
    )
    assert mine(torch.tensor([100.0]), bits=8).dtype == torch.int8
    assert mine(torch.tensor([300.0]), bits=32).tolist() == [300]


@pytest.mark.parametrize(("dtype", "dims"), [("fp16", "n"), ("fp32", "_half")])
def test_an_output_may_be_an_input_only_if_their_elements_coincide(dtype, dims):
    mine = on_the_cpu(
        arguments=dict(x=In("fp32", "n"), out=Out(dtype, dims, may_be="x")),
        derived=dict(_half=lambda c: c.n // 2),
        reference=lambda out: out.zero_(),
    )
    x = torch.ones(8)
    with pytest.raises(ValueError, match="out shares memory with x"):
        mine(x, out=x.view(torch.float16)[:8] if dtype == "fp16" else x[:4])
