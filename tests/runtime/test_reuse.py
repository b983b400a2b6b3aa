"""A call that follows others gives what it would have given first."""

import math
from pathlib import Path

import torch

from autotune.codegen.functions import function_of
from autotune.runtime.declare import In, Op, Out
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
