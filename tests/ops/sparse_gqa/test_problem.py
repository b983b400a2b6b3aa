"""The gate's answer and tolerance, and the inputs that are timed."""

import itertools

import pytest
import torch

from autotune.measure import gate
from autotune.ops.attention_answer import answer
from autotune.ops.sparse_gqa import problem
from autotune.runtime.reference.gqa import occurrences, pieces, visible
from tests.tensors import require_right

SMALL = {"heads": 6, "kv_heads": 2, "batch": 9, "q_len": 3, "head_dim": 64, "k": 40, "dtype": "fp16"}


def by_the_book(q, k_cache, v_cache, indices, seq_lens, softmax_scale, k_scale=None, v_scale=None, rounded=None):
    """In float64, one row at a time. The heads that `rounded` marks round q * k_scale to 11 bits."""
    (batch, q_len, heads, _), kv_heads = q.shape, k_cache.shape[1]
    q, out, lse = q.double(), torch.zeros(q.shape), torch.zeros(q.shape[:3])
    if k_scale is not None:
        q, v_cache = q * k_scale.repeat_interleave(heads // kv_heads, 0), v_cache * v_scale[:, None]
    if rounded is not None:
        q = q.half().double().where(rounded[..., None], q)
    for b, s in itertools.product(range(batch), range(q_len)):
        kept = [i for i in indices[b, s].tolist() if 0 <= i <= int(seq_lens[b]) - q_len + s]
        scores = softmax_scale * q[b, s].unflatten(0, (kv_heads, -1)) @ k_cache[b][:, kept].double().mT
        out[b, s] = (scores.softmax(-1) @ v_cache[b][:, kept].double()).flatten(0, 1)
        lse[b, s] = scores.logsumexp(-1).flatten()
    return {"out": out, "lse": lse}


@pytest.mark.parametrize("kv_dtype", ["fp16", "int8"])
@pytest.mark.parametrize("q_len", [1, 3], ids=["gathered", "shared"])
def test_the_answer_is_the_formula_in_pieces_of_any_size(monkeypatch, kv_dtype, q_len):
    inputs = problem.inputs(SMALL | {"kv_dtype": kv_dtype, "q_len": q_len}, "cpu")
    right = by_the_book(**inputs)
    for most_scores in (500, 12_000, 1 << 26):
        monkeypatch.setattr("autotune.runtime.reference.gqa.MAX_SCORES", most_scores)
        for name, found in problem.expected(inputs).items():
            torch.testing.assert_close(found.value, right[name], atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_only_modest_heads_may_round_their_queries(dtype):
    torch.manual_seed(0)
    inputs = problem.inputs(SMALL | {"dtype": dtype, "kv_dtype": "int8", "q_len": 13}, "cpu")
    modest = problem.roundable_heads(inputs["q"], inputs["k_scale"], inputs["softmax_scale"])
    expected, strict = problem.expected(inputs), answer(inputs["q"], pieces(**inputs), 64)
    found = by_the_book(**inputs, rounded=modest)

    require_right(found, expected)
    assert all(torch.equal(expected[name].tolerance[~modest], strict[name].tolerance[~modest]) for name in strict)
    with pytest.raises(gate.Wrong):
        require_right(found, strict)
    with pytest.raises(gate.Wrong):
        require_right(by_the_book(**inputs, rounded=torch.ones_like(modest)), expected)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_the_gate_has_plain_rows_repeats_and_large_queries(dtype):
    inputs = problem.inputs(SMALL | {"batch": 1, "q_len": 200, "k": 333, "dtype": dtype, "kv_dtype": "int8"}, "cpu")
    positions = visible(inputs["indices"], inputs["seq_lens"], inputs["k_cache"].shape[2])
    counts = occurrences(positions, inputs["k_cache"].shape[2])
    modest = problem.roundable_heads(inputs["q"], inputs["k_scale"], inputs["softmax_scale"]).all(-1)

    plain = modest & (counts.amax(-1) == 1) & (2 * counts.sum(-1) > positions.amax(-1))

    assert plain.sum() > 100 and plain[0, 64:128].all() and (counts.amax(-1) > 1).sum() > 20 and (~modest).sum() > 10


def test_some_16_bit_caches_of_the_gate_are_finite_within_their_length():
    inputs = problem.inputs(SMALL | {"batch": 1, "q_len": 200, "kv_dtype": "fp16", "k": 333}, "cpu")
    length = int(inputs["seq_lens"])
    for cache in (inputs["k_cache"][0], inputs["v_cache"][0]):
        assert cache[:, length:].isnan().all() and cache[:, :length].isnan().any((1, 2)).tolist() == [False, True]


def test_timed_rows_list_2048_distinct_positions_and_the_floor_counts_each_once():
    shape = SMALL | {"batch": 2, "q_len": 2, "k": 2051, "kv_dtype": "int8"}
    inputs = problem.timing_inputs(shape, "cpu", 0)
    rows = [[set(row) - {-1} for row in sequence] for sequence in inputs["indices"].tolist()]

    assert all(len(row) == 2048 and max(row) <= 8190 + s for sequence in rows for s, row in enumerate(sequence))
    assert problem.streamed(shape, inputs).nbytes == 2 * 2 * 64 * sum(len(first | second) for first, second in rows)
