"""The real gate, on CPU tensors, against planted bugs."""

import pytest
import torch

from autotune.measure import gate
from autotune.ops.problem import Expected, problem
from tests.fake_gpu import bugs


def verify(function, *, dtype="bf16", gaps=False, m=3, n=24, k=7168):
    torch.manual_seed(0)
    shape = {"m": m, "n": n, "k": k, "dtype": dtype}
    return gate.verify(problem("qkv_a_gemm"), bugs.public(function), shape, "cpu", gaps=gaps)


@pytest.mark.parametrize("wrong_with", [False, True])
def test_a_bug_under_either_value_of_static_weight_shows(wrong_with):
    def function(x, weight, out, static_weight=False):
        (bugs.one_wrong_element if static_weight == wrong_with else bugs.right)(x, weight, out)

    with pytest.raises(gate.Wrong):
        gate.verify(problem("qkv_a_gemm"), function, {"m": 3, "n": 24, "k": 64, "dtype": "bf16"}, "cpu")


@pytest.mark.parametrize("gaps", [False, True])
@pytest.mark.parametrize(("dtype", "bits"), [("bf16", 8), ("fp16", 11)])
def test_a_right_kernel_passes_with_the_error_of_one_rounding(dtype, bits, gaps):
    assert 2**-bits / 8 < verify(bugs.right, dtype=dtype, gaps=gaps) < 2**-bits


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_another_order_of_summing_passes(dtype):
    def split_k(x, weight, out):
        out.copy_(sum(a.float() @ b.float().T for a, b in zip(x.chunk(7, 1), weight.chunk(7, 1), strict=True)))

    assert verify(split_k, dtype=dtype, m=16, n=256) < 2**-8


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (1, 7, 3), (5, 1, 9)])
def test_odd_sizes_pass_on_slices(m, n, k):
    assert verify(bugs.right, gaps=True, m=m, n=n, k=k) < 2**-8


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize(
    ("bug", "message"),
    [
        (bugs.one_wrong_element, r"^1 of 72 values are wrong: out\[2, 5\]"),
        (bugs.one_nan, r"^1 of 72 values are wrong: out\[0, 2\] is nan"),
        (bugs.skips_the_last_column, r"^3 of 72 values are wrong: out\[0, 23\] is nan"),
        (bugs.drops_the_last_product, "values are wrong"),
        (bugs.sums_in_16_bits, "values are wrong"),
        (bugs.writes_before, "wrote outside out"),
        (bugs.writes_after, "wrote outside out"),
        (bugs.changes_x, "changed its input x"),
        (bugs.changes_weight, "changed its input weight"),
        (bugs.accumulates, "^72 of 72 values are wrong"),
        (bugs.accumulates_unless_nan, "two runs gave different bits"),
        (bugs.varies_by_one_bit, "two runs gave different bits"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_planted_bug_is_named(bug, message, dtype):
    with pytest.raises(gate.Wrong, match=message):
        verify(bug, dtype=dtype)


@pytest.mark.parametrize("bug", [bugs.ignores_the_stride_of_x, bugs.writes_between_rows])
def test_a_stride_bug_shows_only_on_slices(bug):
    assert verify(bug) < 2**-8
    with pytest.raises(gate.Wrong):
        verify(bug, gaps=True)


def test_an_answer_kept_from_the_last_check_does_not_pass_the_next():
    kept = []

    def remembers(x, weight, out):
        kept.append(x.float() @ weight.float().T)
        out.copy_(kept[0])

    arguments = problem("qkv_a_gemm"), bugs.public(remembers), {"m": 3, "n": 24, "k": 64, "dtype": "bf16"}, "cpu"
    gate.verify(*arguments)
    with pytest.raises(gate.Wrong, match="values are wrong"):
        gate.verify(*arguments)


def test_only_a_tensor_that_keeps_nan_may_hold_one_and_then_it_must():
    value = torch.tensor([1.0, torch.nan])
    expected = Expected(value, torch.zeros(2))
    assert gate.checked_error("cache", value, expected, keeps_nan=True) == 0
    for result, keeps_nan in ((value, False), (value.nan_to_num(0), True), (value * torch.nan, True)):
        with pytest.raises(gate.Wrong, match="1 of 2 values"):
            gate.checked_error("cache", result, expected, keeps_nan=keeps_nan)
