"""The shapes that are tuned, and the inputs that they are timed with."""

import pytest
import torch

from autotune.ops import Scope
from autotune.ops.mla_decode import problem
from autotune.ops.mla_decode.inputs import gate_lengths
from autotune.workloads.models import deploy
from tests.ops.mla_decode.sample import OP, shape

KEY = OP.key(shape())


def sizes(fixed, **scope):
    return [tuple(OP.sizes(one).values()) for one in OP.usual_shapes(KEY | fixed, Scope(**scope))]


def test_a_deployment_fixes_its_heads_and_its_cache():
    assert OP.keys_for(deploy("deepseek-v3", tp=8)) == [{"heads": 16, **KEY}]


def test_the_usual_heads_share_a_small_table_with_no_huge_shape():
    assert 90 <= len(sizes({})) <= 110
    assert (16, 256, 1024) in sizes({}) and (16, 256, 8192) not in sizes({})


def test_small_calls_have_rows_only_where_tall_tiles_would_take_them():
    rows = sizes({})
    assert {row[0] for row in rows if row[1:] == (4, 512)} == {40, 64, 80, 128, 256, 320, 512}
    assert {(*row[:2], 131072) for row in rows} <= set(rows)


def test_a_narrow_scope_leaves_out_small_calls_beyond_it():
    rows = sizes({"heads": 64}, max_batch=1, max_len=256)
    assert (128, 1, 512) in rows and not [row for row in rows if row[1] == 4 or row == (128, 1, 1024)]


def test_a_narrow_scope_keeps_the_top_of_each_axis():
    rows = sizes({"heads": 16}, max_batch=2, max_len=500)
    assert [row[1:] for row in rows if row[0] == 16] == [(b, n) for b in (1, 8, 256) for n in (1024, 131072)]
    assert rows[-1][0] == 16 * 512


def test_a_shape_that_the_user_names_is_kept_whatever_it_costs():
    assert sizes({"heads": 128, "q_len": 64, "batch": 256, "kv_len": 8192}) == [(8192, 256, 8192)]


@pytest.mark.parametrize("rows", [1, 33, 64, 4097])
def test_any_number_of_rows_has_a_shape(rows):
    place = {"rows": rows, "batch": 9, "kv_len": 1025}
    assert OP.sizes(OP.at_axes(shape(16, 512), place)) == place


def test_fp16_inherits_only_within_one_kind_of_cache():
    assert OP.heirs(shape()) == [shape(dtype="fp16")]
    assert OP.heirs(shape(kv_dtype="fp8")) == [shape(dtype="fp16", kv_dtype="fp8")]


@pytest.mark.parametrize("sizes", [shape(2, 3, 1, 131072, kv_dtype="fp8"), shape(2, 3, 4, 100, 48)], ids=str)
def test_flops_and_the_floor_are_those_of_the_mean_timed_call(sizes):
    turns = [problem.timing_inputs(sizes, "cpu", turn) for turn in range(problem.TURNS)]
    lengths = torch.cat([inputs["seq_lens"] for inputs in turns]).long()
    pairs = 2 * int((lengths + (lengths - 1) + (lengths - 2)).sum())
    assert OP.flops(sizes) == pairs * 2 * (576 + 512) // len(turns)
    assert {problem.streamed(sizes, inputs).shape for inputs in turns} == {(int(lengths.sum()) // len(turns), 576)}
    assert all(inputs["block_table"].shape[1] * sizes["page_size"] >= sizes["kv_len"] for inputs in turns)


def test_the_gate_has_a_sequence_near_the_bound_and_every_awkward_length():
    lengths = gate_lengths(shape(16, 4, 32, 8192))
    assert {0, 1, 3, 4, 63, 64, 65, 128} <= set(lengths) and max(lengths) > 8100 and len(lengths) == 32
    assert min(min(gate_lengths(shape(kv_len=1))) for _ in range(50)) == 1
