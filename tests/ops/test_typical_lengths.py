"""The inputs of a shape that names its lengths."""

import pytest
import torch

from autotune.measure import gate, timer
from autotune.ops import operation
from autotune.ops.mla_decode.lengths import timed_lengths
from autotune.ops.paged_indexer_logits import as_decode
from autotune.ops.problem import problem
from autotune.ops.topk_indices import problem as topk
from autotune.ops.topk_indices.lengths import timed_ends
from autotune.spaces.space import load_space
from tests.fake_gpu.rig import GPU

TOPK = operation("topk_indices")


def decode(batch, lengths=None, heads=16):
    return {"heads": heads, "q_len": 1, "batch": batch, "kv_len": 131072} | ({"lengths": lengths} if lengths else {})


def wide(tokens, lengths="mixed"):
    return {"tokens": tokens, "kv_len": 1 << 20, "k": 2048, "lengths": lengths}


def turns(shape, lengths=timed_lengths):
    return [lengths(shape, turn) for turn in range(3)]


@pytest.mark.parametrize(
    ("lengths", "timed"),
    [
        (None, [2048, 8192, 32768]),
        ("mixed", [2048, 8192, 32768]),
        ("3000", [3000, 3000, 3000]),
        ("2000+9000", [2000, 5500, 9000]),
        ("5+16000+500000", [128, 16000, 131072]),
    ],
)
def test_one_sequence_has_the_least_the_median_and_the_greatest(lengths, timed):
    assert turns(decode(1, lengths)) == [[length] for length in timed]


def test_a_batch_is_uneven_and_shortened_only_where_it_would_be_too_large():
    short, _, long = turns(decode(256, "2000+100000"))
    assert 500 <= min(short) < 600 and 3400 < max(short) <= 3500 and sum(short) == pytest.approx(256 * 2000, rel=0.01)
    assert sum(long) * 1152 == pytest.approx(1.5e9, rel=0.01)
    assert sum(timed_lengths(as_decode(decode(64, "50000")), 0)) == pytest.approx(64 * 50000, rel=0.01)


@pytest.mark.parametrize("name", ["mla_decode", "paged_indexer_logits"])
def test_the_floor_reads_the_mean_of_the_named_lengths(name):
    shape, case = operation(name).checked_shape(decode(1, "200+300+1000"), "test"), problem(name)
    sets = [case.timing_inputs(shape, "cpu", turn) for turn in range(3)]
    assert [int(one["seq_lens"]) for one in sets] == [200, 300, 1000]
    assert [len(case.streamed(shape, one)) for one in sets] == [500] * 3


@pytest.mark.parametrize("lengths", ["mixed", "2000+50000"])
def test_top_k_has_the_lengths_of_the_paged_logits(lengths):
    assert turns(wide(8, lengths), timed_ends) == turns(as_decode(decode(8, lengths)))
    assert [ends[::4] for ends in turns(wide(256, lengths), timed_ends)] == turns(as_decode(decode(64, lengths)))


def test_top_ks_wide_rows_take_little_memory_and_count_only_their_scores():
    shape = {**wide(8), "k": 500}  # so that every row is read
    sets = [{**topk.timing_inputs(shape, "cpu", turn), **topk.outputs(shape, "cpu")} for turn in range(3)]

    assert all(one["logits"].shape == (8, 1 << 20) and one["logits"].untyped_storage().nbytes() < 7e6 for one in sets)
    touched = sum(timer.touched_bytes(topk, shape, one) for one in sets)
    paging = sum(one[name].nbytes for one in sets for name in ("block_table", "seq_ids", "ends"))
    assert (touched - paging) // 3 == pytest.approx(TOPK.traffic(shape), abs=4)
    assert topk.streamed(shape, sets[0]).nbytes == 8 * 2048 * 4


def test_the_function_takes_top_ks_wide_rows_and_they_share_no_score_or_slot(kernels):
    inputs = topk.timing_inputs({**wide(3, "500"), "kv_len": 163840, "k": 100}, "cpu", 0)

    slots = kernels.topk_indices(**inputs).long()

    position = inputs["block_table"].flatten().argsort()[slots // 64] % inputs["block_table"].shape[1] * 64 + slots % 64
    picked = inputs["logits"].gather(1, position).sort(descending=True).values
    best = [row[:end].topk(100).values for row, end in zip(inputs["logits"], inputs["ends"], strict=True)]
    assert torch.equal(picked, torch.stack(best)) and len(picked.unique()) == len(slots.unique()) == 300


def test_a_row_with_no_lengths_is_timed_full_and_with_no_table():
    shape = {"tokens": 2, "kv_len": 1 << 20, "k": 2048}
    inputs = topk.timing_inputs(shape, "cpu", 0)
    assert (inputs["ends"].tolist(), inputs.keys()) == ([1 << 20] * 2, {"logits", "ends", "k"})
    assert inputs["logits"].is_contiguous() and topk.streamed(shape, inputs).nbytes == 8 << 20


def test_the_gate_of_many_wide_rows_is_narrower(monkeypatch):
    monkeypatch.setattr(topk, "MOST_GATED_SCORES", 8000)
    assert gate.pose(topk, wide(8), "cpu").inputs["logits"].shape == (8, 1000)


@pytest.mark.parametrize("tokens", [1, 8])
def test_few_rows_of_any_length_get_blocks_enough_for_a_context_that_is_longer_than_the_timed_ones(tokens):
    configs = [one.config for one in load_space(TOPK).feasible(wide(tokens), GPU) if one.variant != "portable"]
    assert min(one["held"] * one["blocks"] for one in configs) == 262144


def test_a_lone_row_of_any_length_is_also_timed_on_a_very_long_one():
    assert turns(wide(1), timed_ends) == [[2048], [8192], [131072]]


def test_a_row_with_no_more_than_k_scores_is_not_read():
    few, more = ({"tokens": 3, "kv_len": width, "k": 100} for width in (100, 101))
    assert (TOPK.traffic(few), TOPK.traffic(more)) == (4 * 300, 4 * 603)
