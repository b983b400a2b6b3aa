"""The shapes that are tuned, and what the gate tells apart."""

import math
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from autotune.measure import gate
from autotune.ops import Scope
from autotune.ops.mla_prefill.lengths import timed_lengths
from tests.covering import space_of
from tests.ops.mla_prefill.cases import PROBLEM
from tests.samples import assert_refused

OP = space_of("mla_prefill").op
SHAPE = {"heads": 2, "batch": 3, "q_len": 200, "kv_len": 260, "tokens": 400}


@given(st.integers(1, 50), st.integers(1, 5000), st.floats(0, 1))
def test_timed_lengths_have_the_shapes_longest_and_total(batch, q_len, fullness):
    tokens = q_len + batch - 1 + int(fullness * (batch - 1) * (q_len - 1))
    lengths = timed_lengths({"batch": batch, "q_len": q_len, "kv_len": q_len + 7, "tokens": tokens})

    queries = [new for new, keys in lengths if keys == new + 7 and new > 0]
    assert (len(queries), max(queries), sum(queries)) == (batch, q_len, tokens)


def test_the_grids_batches_are_uneven_and_a_given_one_is_even():
    grid = OP.usual_shapes(OP.checked_shape({"heads": 16}, "", needs_axes=False), Scope())
    assert all(len(set(timed_lengths(shape))) > min(shape["batch"] // 2, 8) for shape in grid)

    given = OP.checked_shape({"heads": 16, "batch": 4, "q_len": 1024}, "")
    assert timed_lengths(given) == [(1024, 1024)] * 4
    assert OP.flops(given) == 4 * 16 * 1024 * 1025 * 320


@pytest.mark.parametrize(
    ("sizes", "phrase"),
    [
        ("q_len=64,kv_len=8", "at least q_len"),
        ("batch=2,q_len=64,tokens=129", "from 65 to 128"),
        ("head_dim=128", "192"),
    ],
)
def test_sizes_that_do_not_go_together_are_refused(cli, sizes, phrase):
    assert_refused(cli("tune", "mla_prefill", "--shape", sizes, "--dry-run"), phrase)


FAULTS = {
    "a key too few": lambda given: given | {"cu_seqlens_k": given["cu_seqlens_k"] - 1},
    "a key too many": lambda given: given | {"cu_seqlens_k": given["cu_seqlens_k"] + 1},
    "the other mask": lambda given: given | {"causal": not given["causal"]},
    "a scale that is 0.1% off": lambda given: given | {"softmax_scale": given["softmax_scale"] * 1.001},
    "the heads' values swapped": lambda given: given | {"v": given["v"].flip(1)},
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_gate_catches(kernels, fault):
    random.seed(fault), torch.manual_seed(0)
    with pytest.raises(gate.Wrong, match="values are wrong"):
        gate.verify(PROBLEM, lambda **given: kernels.mla_prefill(**FAULTS[fault](given)), SHAPE | OP.forms[0], "cpu")


def test_the_gate_catches_an_lse_in_base_two(kernels):
    def in_base_two(**given):
        kernels.mla_prefill(**given)[1].div_(math.log(2))

    with pytest.raises(gate.Wrong, match="lse"):
        gate.verify(PROBLEM, in_base_two, SHAPE | OP.forms[0], "cpu")
