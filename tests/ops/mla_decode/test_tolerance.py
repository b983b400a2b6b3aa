"""The gate passes the roundings that a kernel may make, and nothing that is slightly wrong."""

import pytest
import torch

from autotune.measure import gate
from autotune.ops.mla_decode import problem
from autotune.ops.mla_decode.inputs import inputs_with
from tests.ops.mla_decode.sample import shape


def emulate(inputs, splits=1, change=lambda seen: seen, softmax_factor=1.0, value_factor=1.0):
    """In float64, but for a rounding of the weights, of each split's output and of the result."""
    q, cache, scale = inputs["q"], inputs["kv_cache"], float(inputs.get("kv_scale", 1))
    [length], q_len = inputs["seq_lens"].tolist(), q.shape[1]
    keys = cache.double()[inputs["block_table"][0, : -(-length // 64)]].flatten(0, 1)[:length] * scale
    seen = change(torch.arange(length) <= torch.arange(length - q_len, length)[:, None, None])
    scores = (q[0].double() @ keys.T * inputs["softmax_scale"] * softmax_factor).masked_fill(~seen, -torch.inf)
    lse, out = scores.logsumexp(-1), 0
    for part, values in zip(scores.chunk(splits, -1), keys[:, :512].chunk(splits), strict=True):
        weights = (part - part.amax(-1, keepdim=True)).exp()
        mean = weights.to(q.dtype).double() @ values / weights.sum(-1, keepdim=True)
        out += (mean.to(q.dtype) * (part.logsumexp(-1) - lse).exp()[..., None]).nan_to_num()
    return {"out": (out * value_factor).to(q.dtype)[None], "lse": lse.float()[None]}


def worst_ratios(inputs, **options):
    results = emulate(inputs, **options)
    return {
        name: float(((results[name] - answer.value).abs() / answer.tolerance).max())
        for name, answer in problem.expected(inputs).items()
    }


def inputs_of(form, length, heads=12, q_len=2):
    torch.manual_seed(length)
    return inputs_with(shape(heads, q_len, 1, length, **form), "cpu", [length])


@pytest.mark.parametrize(("length", "splits"), [(2, 1), (9, 2), (200, 3), (3000, 16)])
def test_the_allowed_roundings_use_under_two_thirds_of_the_tolerance(form, length, splits):
    ratios = worst_ratios(inputs_of(form, length, heads=128), splits=splits)
    assert 0.05 < ratios["out"] < 0.66 and ratios["lse"] < 0.1


def without(key):
    return lambda seen: seen & (torch.arange(seen.shape[-1]) != key)


@pytest.mark.parametrize(
    ("fault", "caught_by"),
    [
        ({"change": without(1234)}, ["lse"]),
        ({"change": without(7999)}, ["out", "lse"]),
        ({"change": torch.ones_like}, ["out", "lse"]),
        ({"softmax_factor": 1.001}, ["lse"]),
        ({"value_factor": 1.04}, ["out"]),
    ],
    ids=["a key dropped", "the newest key dropped", "one key too many", "softmax scale", "value scale"],
)
def test_a_slight_fault_is_beyond_the_tolerance(form, fault, caught_by):
    ratios = worst_ratios(inputs_of(form, 8000), **fault)
    assert all(ratios[name] > 1 for name in caught_by), ratios


def test_a_row_with_no_key_must_be_exactly_zero(mla_decode):
    def nearly(out, **tensors):
        mla_decode(out=out, **tensors)
        out[out == 0] = 1e-30

    with pytest.raises(gate.Wrong, match="values are wrong: out"):
        gate.verify(problem, nearly, shape(2, 3, 12, 100), "cpu")
