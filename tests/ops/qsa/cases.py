"""The hard cases of Qwen's indexer. The CPU reference, the interpreted kernels and the GPU must all pass them.

Each takes something that has the three functions, a device, and the activations' dtype.
"""

from importlib import import_module
from unittest import mock

import torch

from autotune.measure.gate import Guarded, bits, poison
from tests.ops.qsa.state import State, offsets
from tests.tensors import ints

JUNK = 2**31 - 1
CASES = []


def case(function):
    CASES.append(function)
    return function


def unturned(device, dtype, positions=64):
    cos = torch.ones(positions, 8, device=device)
    return {"norm_weight": torch.ones(16, dtype=dtype, device=device), "cos": cos, "sin": 0 * cos}


def scoring(device, dtype, *scores):
    """Block keys of 16 channels that a query of ones scores in these proportions."""
    keys = torch.zeros(len(scores), len(scores[0]), 16, dtype=dtype, device=device)
    keys[..., 3] = torch.tensor(scores)
    return keys


def select(kernels, keys, cu_seqlens, seq_lens, tokens, **options):
    q, options = keys.new_ones(tokens, 1, 16), unturned(keys.device, keys.dtype) | {"budget": 4, "ratio": 2} | options
    out = Guarded(ints(keys.device, 0).expand(tokens, options["budget"] + options["ratio"] - 1).contiguous(), True)
    lengths = ints(keys.device, *cu_seqlens), ints(keys.device, *seq_lens)
    rows = kernels.qsa_select(q, keys, *lengths, **options, out=out.tensor.fill_(77)).tolist()
    assert out.is_intact()
    return rows


@case
def a_block_is_the_normed_mean_turned_to_its_first_position(kernels, device, dtype):
    raw = torch.tensor([[1, 1, 1, 1], [3, -5, 3, 3], [8, 0, 8, -8], [0, 8, 0, 0], [9, 7, 5, 3]], device=device).to(
        dtype
    )
    blocks, ring = raw.new_full((1, 3, 4), 77), raw.new_full((1, 3, 4), 77)
    cos, sin = torch.tensor([[1, 9, 0, 9, 9], [0, 9, 1, 9, 9.0]], device=device)[..., None]
    options = {"norm_weight": raw.new_tensor([1, 2, 3, 4]), "cos": cos, "sin": sin, "ratio": 2, "eps": 12.0}

    kernels.qsa_compress(raw, blocks, ring, ints(device, 0, 5), ints(device, 5), **options)

    second = torch.tensor([-2, 1, 3, -4]) * 4 / 28**0.5
    torch.testing.assert_close(blocks[0].cpu(), torch.tensor([[0.5, -1, 1.5, 2], second, [77] * 4]).to(dtype))
    assert torch.equal(ring[0], raw[[3, 4, 2]])


@case
def uneven_pieces_give_the_bits_of_the_whole_and_write_nothing_else(kernels, device, dtype):
    sizes = [(128, 32, 4, 3), (256, 32, 3, 7), (22, 5, 7, 6), (16, 8, 1, 0)]
    for own_tables, (width, pairs, ratio, slots) in zip((False, True) * 2, sizes, strict=True):
        options = {"width": width, "pairs": pairs, "ratio": ratio, "slots": slots, "own_tables": own_tables}
        whole, pieces = (State(device, dtype, 3, 14 // ratio + 1, **options) for _ in "ab")
        whole.feed(kernels, [14, 2, 9])
        for counts in ([3, 0, 1], [10, 0, 2], [0, 1, 5], [1, 1, 1]):
            pieces.feed(kernels, counts)
        pieces.require_right_blocks()
        assert pieces.block_keys.isnan().all(2).sum(1).tolist() == [1, *(14 // ratio + 1 - n // ratio for n in (2, 9))]
        for first, second in zip(whole.guarded, pieces.guarded, strict=True):
            assert torch.equal(bits(first.storage), bits(second.storage)) and first.is_intact()


@case
def lowering_a_length_undoes_speculative_tokens(kernels, device, dtype):
    state = State(device, dtype, 4, 5, slots=5 + 3)
    state.feed(kernels, [4, 5, 6, 7])
    accepted, state.history = state.history, state.history.roll(1, 2)
    state.feed(kernels, [5] * 4)
    state.lengths, state.history = [4, 5, 6, 7], accepted

    state.feed(kernels, [8, 3, 2, 1])

    state.require_right_blocks()


@case
def a_request_shorter_than_its_new_tokens_writes_and_selects_nothing(kernels, device, dtype):
    """Only the last one fits: its 11 tokens finish both blocks. Then its 10 take every angle."""
    for lengths, positions in (([1, 2, 3, -JUNK, 0, 11], 16), ([0, 0, 3, 3, 3, 10], 10)):
        state = State(device, dtype, 6, 2, width=16, pairs=8)
        state.lengths, state.ring[:], state.block_keys[:] = lengths, 1, 1
        options = state.options | {name: state.options[name][:positions] for name in ("cos", "sin")}
        raw, packing = state.history[:, :4].flatten(0, 1), state.packing([4] * 6)

        kernels.qsa_compress(raw, state.block_keys, state.ring, *packing, **options)
        rows = kernels.qsa_select(raw[:, None], state.block_keys, *packing, **options, budget=8)

        for tensor in (state.block_keys, state.ring):
            assert (tensor != 1).flatten(1).any(1).tolist() == [False] * 5 + [True]
        assert (rows >= 0).sum(1).tolist() == [0] * 20 + list(range(lengths[-1] - 3, lengths[-1] + 1))


@case
def a_row_has_its_best_blocks_then_its_tail_then_padding(kernels, device, dtype):
    keys = scoring(device, dtype, [2, 1, 3, 5, torch.nan])

    assert select(kernels, keys, [0, 9], [9], 9) == [
        [0, -1, -1, -1, -1], [0, 1, -1, -1, -1], [0, 1, 2, -1, -1], [0, 1, 2, 3, -1], [0, 1, 2, 3, 4],
        [0, 1, 4, 5, -1], [0, 1, 4, 5, 6], [4, 5, 6, 7, -1], [4, 5, 6, 7, 8],
    ]  # fmt: skip


@case
def ties_go_to_the_lower_block_and_nan_ranks_lowest(kernels, device, dtype):
    nan = torch.nan
    keys = scoring(device, dtype, [-9, -1, 0, -5], [1, 2, 2, 2], [nan, -1, nan, 1], [nan] * 4, [1, 6e4, 2, 5e4])

    rows = select(kernels, keys, range(6), [8] * 5, 5, ratio=2)

    assert [row[:4:2] for row in rows] == [[0, 2], [2, 4], [2, 6], [0, 2], [2, 6]]


@case
def rows_of_no_request_and_requests_of_no_row_select_nothing(kernels, device, dtype):
    keys, none = scoring(device, dtype, *[[1, 2, 3]] * 3), [-1] * 5

    assert select(kernels, keys, [3, 3, 4, 4], [6, 7, 6], 40) == [*[none] * 3, [2, 3, 4, 5, 6], *[none] * 36]
    assert select(kernels, keys, [0, 0, 0, 0], [6, 7, 6], 2) == [none] * 2
    assert select(kernels, keys, [1, 1, 2, 2], [JUNK, 1, 6], 3) == [none, [0, -1, -1, -1, -1], none]
    assert select(kernels, keys, [0, 0, 0, 0], [6, 7, 6], 0) == []
    assert select(kernels, keys[:0], [0], [], 2) == [none] * 2
    assert select(kernels, keys[:1, :0], [0, 1], [1], 1) == [[0, -1, -1, -1, -1]]


@case
def a_length_may_equal_max_seq_len(kernels, device, dtype):
    keys = scoring(device, dtype, [1, 2, 3, 4])

    assert select(kernels, keys, [0, 1], [7], 1, max_seq_len=7) == [[2, 3, 4, 5, 6]]
    assert select(kernels, keys, [1, 2], [1], 2, max_seq_len=1) == [[-1] * 5, [0, -1, -1, -1, -1]]
    assert select(kernels, keys, [0, 1], [9], 1, max_seq_len=JUNK) == [[4, 5, 6, 7, 8]]


@case
def each_of_many_requests_is_found(kernels, device, dtype):
    state, counts = State(device, dtype, 70, 2, width=16, pairs=8), [0] * 70
    counts[31], counts[32], counts[64], counts[69] = 4, 5, 1, 4
    state.feed(kernels, counts)

    q = state.history.new_ones(14, 1, 16)
    *_, lengths = kernels.qsa_scores(q, state.block_keys, *state.packing(counts), **state.options)

    state.require_right_blocks()
    assert lengths.tolist() == [1, 2, 3, 4, 1, 2, 3, 4, 5, 1, 1, 2, 3, 4]


@case
def any_head_size_and_ratio_selects_the_best_in_chunks_of_any_size(kernels, device, dtype):
    chunks = import_module(f"{kernels.__name__}.runtime.ops.qsa_select")
    for heads, width, pairs, ratio in [(4, 128, 32, 4), (4, 256, 32, 2), (16, 256, 64, 5), (19, 22, 3, 1)]:
        state, counts = (
            State(device, dtype, 3, 70, width=width, pairs=pairs, ratio=ratio, own_tables=ratio == 2),
            [4, 0, 3],
        )
        state.lengths, budget = [70 * ratio, 9, 6 * ratio + 1], 5 * ratio
        state.block_keys[0], state.block_keys[2, :7] = torch.randn(70, width), torch.randn(7, width)
        q = torch.randn(7, heads + 1, width).to(device, dtype)[:, :heads]

        with mock.patch.object(chunks, "CHUNK_BYTES", 5 * chunks.row_bytes(70, 5)):
            rows = kernels.qsa_select(q, state.block_keys, *state.packing(counts), **state.options, budget=budget)

        places = [(b, state.lengths[b] - n + i) for b, n in enumerate(counts) for i in range(n)]
        for row, own, place in zip(rows.tolist(), q, places, strict=True):
            state.require_right_row(row, own, *place, budget)


@case
def the_usual_budget_keeps_2051_tokens_and_then_drops_the_worst_block(kernels, device, dtype):
    keys = scoring(device, dtype, [1] * 513)
    keys[0, 200] = 0

    rows = select(kernels, keys, [0, 2], [2052], 2, budget=2048, ratio=4, **unturned(device, dtype, 2052))

    assert rows == [list(range(2051)), [*range(800), *range(804, 2052), -1, -1, -1]]


@case
def misaligned_tensors_are_read_and_written_where_they_lie(kernels, device, dtype):
    def shifted(tensor):
        return poison(tensor.new_empty(*tensor.shape[:-1], tensor.shape[-1] + 1))[..., 1:].copy_(tensor)

    state = State(device, dtype, 1, 6, width=32, pairs=8)
    state.block_keys, state.ring = shifted(state.block_keys), shifted(state.ring)
    state.options |= {name: shifted(state.options[name]) for name in ("norm_weight", "cos", "sin")}
    q = shifted(torch.randn(1, 2, 32).to(device, dtype))
    state.feed(kernels, [22])
    state.feed(kernels, [3])

    row = kernels.qsa_select(q, state.block_keys, offsets(device, [1]), ints(device, 25), **state.options, budget=8)

    state.require_right_blocks()
    state.require_right_row(row[0].tolist(), q[0], 0, 24, 8)
