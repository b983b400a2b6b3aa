"""What attention kernels get wrong, on the reference and on every variant. known.py explains the answers."""

import math

import pytest
import torch

from autotune.measure import gate
from autotune.ops.mla_decode import problem
from autotune.ops.mla_decode.inputs import inputs_with
from autotune.runtime.tensors import DTYPES
from tests.ops.mla_decode.known import KV_SCALE, Case, paged
from tests.ops.mla_decode.sample import shape

BORDERS = [1, 2, 47, 48, 63, 64, 65, 0, 128, 129, 257, 1030]


def equal_keys(kernels, heads, key, query, value, softmax_scale, kv_scale=KV_SCALE):
    """Sequences whose keys all score the same, so that the output is `value`."""
    lengths, dtype = torch.tensor([1, 70, 1100], device=kernels.device), DTYPES[kernels.form["dtype"]]
    keys = torch.full((int(lengths.sum()), 576), value, dtype=dtype, device=kernels.device)
    q = keys.new_zeros(3, 1, heads, 576)
    keys[:, 512:], q[..., 512:] = key, query
    inputs = {"q": q, **paged(keys, lengths, 64, 2048, kernels.form["kv_dtype"], kv_scale)}
    lse = (64 * key * query * softmax_scale + lengths.log())[:, None, None].repeat(1, 1, heads)
    return Case(inputs | {"softmax_scale": softmax_scale}, torch.full_like(q[..., :512].float(), value), lse)


@pytest.mark.parametrize("page_size", [1, 16, 48, 64, 256])
def test_unused_slots_and_table_entries_never_enter_the_sum(kernels, heads, page_size):
    kernels.check(kernels.counting(BORDERS, heads=heads, page_size=page_size))


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(("heads", "q_len", "page_size"), [(4, 2, 64), (20, 3, 16), (16, 7, 48), (3, 70, 64)])
def test_tokens_across_a_page_or_split_see_their_own_prefix(kernels, heads, q_len, page_size, causal):
    lengths = [q_len - 1, q_len, 65, 66, 130, 513, 1025]
    kernels.check(kernels.counting(lengths, heads=heads, q_len=q_len, page_size=page_size, causal=causal))


def test_a_chunk_of_512_tokens_leaves_whole_splits_unseen(kernels):
    kernels.check(kernels.counting([300, 1100], heads=5, q_len=512))


@pytest.mark.parametrize("lengths", [[0], [0, 0, 0], [1, 0, 2]], ids=str)
def test_a_row_with_no_key_is_zero_even_if_every_split_is_empty(kernels, heads, lengths):
    kernels.check(kernels.counting(lengths, heads=heads, q_len=3, bound=131072))


@pytest.mark.parametrize(("heads", "q_len"), [(16, 1), (20, 3), (128, 1)])
def test_long_runs_with_no_key_may_have_queries_of_nan(kernels, heads, q_len):
    """As the groups of a mixed layer call do, beside a prefill."""
    idle = [0] * (1000 if kernels.device == "cuda" else 2)
    case = kernels.counting([*idle, 700, 1, *idle, 65, *idle], heads=heads, q_len=q_len)
    case.inputs["q"][case.inputs["seq_lens"] == 0] = torch.nan
    kernels.check(case)


def test_a_length_may_be_negative_or_equal_to_the_bound(kernels, heads):
    case = kernels.counting([0, 100, 192, 192], heads=heads, q_len=2, bound=192)
    kernels.check(case.changed(seq_lens=case.inputs["seq_lens"].new_tensor([-5, 100, 192, 192])))
    case = kernels.counting([0, 99, 100, 100], heads=heads, q_len=2)
    claimed = case.inputs["seq_lens"].new_tensor([-(2**31), 99, 100, 100])
    kernels.check(case.changed(seq_lens=claimed, max_seq_len=100))


def test_one_long_sequence_among_many_short_ones(kernels, heads):
    kernels.check(kernels.counting([*range(31), 9001, *range(32, 0, -1)], heads=heads, bound=131072))


@pytest.mark.parametrize("sign", [-1, 1])
def test_huge_scores_of_either_sign_cancel(kernels, heads, sign):
    query, softmax_scale = (2.0**100, 1.0) if kernels.form["dtype"] == "bf16" else (2.0**15, 2.0**20)
    kernels.check(equal_keys(kernels, heads, 128.0, sign * query, 3.0, softmax_scale))


def test_values_whose_sum_is_beyond_fp16_average(kernels, heads):
    kernels.check(equal_keys(kernels, heads, 128.0, 2.0**-10, 448.0 * 128, 1.0, kv_scale=128.0))


def test_lse_is_a_natural_log(kernels, heads):
    case = equal_keys(kernels, heads, 1.0, 1.0, 1.0, 0.125)
    assert float(case.lse[1, 0, 0]) == pytest.approx(8 + math.log(70))
    kernels.check(case)


@pytest.mark.parametrize("form", [{"dtype": dtype, "kv_dtype": "fp8"} for dtype in ("bf16", "fp16")], ids=str)
def test_every_e4m3_number_is_read_exactly_with_a_scale_on_the_device(kernels, heads):
    case = kernels.counting([1], heads=heads)
    codes = torch.arange(512, device=kernels.device) % 256
    codes = codes.masked_fill(codes % 128 == 127, 0).to(torch.uint8)
    cache = case.inputs["kv_cache"]
    cache[case.inputs["block_table"][0, 0], 0, :512] = codes
    inputs = case.inputs | {"kv_cache": cache.view(DTYPES["fp8"]), "kv_scale": torch.tensor(4.0, device=kernels.device)}
    for name, function in kernels.taking(inputs).items():
        assert (function(**inputs)[0] == 4 * codes.view(DTYPES["fp8"]).float()).all(), name


@pytest.mark.parametrize(("heads", "q_len"), [(1, 1), (16, 1), (20, 1), (33, 1), (128, 1), (20, 5)])
def test_random_heads_pass_the_gate_amid_poison(kernels, heads, q_len):
    sizes = shape(heads, q_len, 5, 700, **kernels.form)
    inputs = inputs_with(sizes, kernels.device, [64, 0, 700, 3, 193])
    question, faults = gate.Question(inputs, problem.expected(inputs)), {}
    for name, function in kernels.taking(inputs).items():
        try:
            gate.verify(problem, function, sizes, kernels.device, question=question)
        except gate.Wrong as wrong:
            faults[name] = str(wrong)
    assert faults == {}


def within(tensor, shape, index):
    """A copy of `tensor` that is a slice of a larger one, whose other elements are poison."""
    return gate.poison(tensor.new_empty(shape))[index].copy_(tensor)


@pytest.mark.parametrize("page_size", [1, 64])
def test_the_views_that_engines_pass_are_honoured(kernels, heads, page_size):
    case = kernels.counting([200, 0, 65], heads=heads, q_len=2, page_size=page_size)
    q, cache, table = (case.inputs[name] for name in ("q", "kv_cache", "block_table"))
    head_major = q[..., :512].permute(2, 0, 1, 3).contiguous().permute(1, 2, 0, 3)
    joined_out = q.new_full(q.shape, 7)
    views = case.changed(
        q=(head_major, within(q[..., 512:], (3, 2, heads, 192), (..., slice(128, None)))),
        kv_cache=within(cache, (len(cache), 3, page_size, 576), (slice(None), 1)),
        block_table=within(table, (3, table.shape[1] + 5), (slice(None), slice(1, -4))),
        seq_lens=within(case.inputs["seq_lens"], (4,), slice(1, None)),
        out=joined_out[..., :512],
        lse=case.lse.new_empty(heads, 3, 2).permute(1, 2, 0),
    )
    kernels.check(views)
    assert (joined_out[..., 512:] == 7).all()


def test_one_query_may_be_broadcast_over_the_batch(kernels, heads):
    case = kernels.counting([70, 9], heads=heads, q_len=2)
    kernels.check(case.changed(q=case.inputs["q"][:1, :1].expand(2, 2, -1, -1)))


@pytest.mark.parametrize(("spare", "start"), [(16, 16), (16, 1), (1, 0)], ids=["gaps", "odd start", "odd stride"])
@pytest.mark.parametrize("name", ["q", "kv_cache", "out"])
def test_sliced_and_misaligned_rows_are_right_or_refused(kernels, name, spare, start):
    case = kernels.counting([130, 5], heads=40)
    tensor = case.inputs.get(name, case.out.to(case.dtype))
    *outer, width = tensor.shape
    kernels.check(case.changed(**{name: within(tensor, (*outer, width + spare), (..., slice(start, start + width)))}))
