"""The hard cases of sparse attention. The CPU reference, the interpreted kernels and the GPU must all pass them.

Each takes one operation's function, a device, and the form that the function was built for.
"""

import contextlib
import itertools
import os

import torch

from autotune.measure import gate
from autotune.ops.problem import problem
from autotune.ops.sparse_mla.problem import cache_of
from autotune.runtime.tensors import DTYPES
from tests.tensors import E4M3, ints

INF, NAN, JUNK = torch.inf, torch.nan, 2**31 - 1
CASES = []


def case(op):
    def register(function):
        CASES.append((op, function))
        return function

    return register


def is_interpreted():
    """Triton's interpreter takes too long over a long row."""
    return "TRITON_INTERPRET" in os.environ


@contextlib.contextmanager
def unless_it_needs(constraint):
    try:
        yield
    except gate.Wrong as wrong:
        if f"constraint {constraint}" not in str(wrong):
            raise


def passes_the_gate(op, function, device, shape):
    """A kernel for 32 heads declines the sizes with more, and every case has some with fewer."""
    with unless_it_needs("heads_fit_the_tile"):
        gate.verify(problem(op), function, shape, device, gaps=True)


@case("topk_indices")
def short_rows_give_their_columns_and_then_padding(topk, device, form):
    logits = torch.full((6, 9), NAN, device=device)
    starts, ends = ints(device, 0, 2, 5, 7, -4, JUNK), ints(device, 3, 6, 5, 99, -JUNK, JUNK)

    out = topk(logits, ends, 4, starts=starts, out=torch.zeros(6, 4, dtype=torch.int32, device=device))

    assert out.tolist() == [[0, 1, 2, -1], [2, 3, 4, 5], [-1] * 4, [7, 8, -1, -1], [-1] * 4, [-1] * 4]


@case("topk_indices")
def logits_no_wider_than_k_are_listed_whole(topk, device, form):
    logits, table = torch.randn(4, 4, device=device), ints(device, 7, 2, -1, 5).view(2, 2)
    starts, ends, ids = ints(device, 0, 1, 3, 0), ints(device, 9, 4, 2, 4), ints(device, 0, 1, 0, 2)

    assert topk(logits, ends, 5, starts=starts).tolist()[:3] == [[0, 1, 2, 3, -1], [1, 2, 3, -1, -1], [-1] * 5]
    slots = topk(logits, ends, 4, starts=starts, block_table=table, page_size=2, seq_ids=ids)
    assert slots.tolist() == [[14, 15, 4, 5], [-1, -1, 10, -1], [-1] * 4, [-1] * 4]
    passes_the_gate("topk_indices", topk, device, {"tokens": 9, "kv_len": 2001, "k": 2048})


@case("topk_indices")
def scores_rank_from_infinity_down_to_nan(topk, device, form):
    logits = torch.tensor([[NAN, -0.0, -INF, 1e-45, 0.0, -NAN, INF, -1e-45, -3e38, INF, NAN]], device=device)
    best_first = [6, 3, 1, 4, 7, 8, 2, 0]
    for k in range(1, 9):
        assert topk(logits, ints(device, 9), k).tolist() == [sorted(best_first[:k])]


@case("topk_indices")
def a_flood_of_ties_goes_to_the_lowest_columns(topk, device, form):
    length = 9000 if is_interpreted() else 300_000
    logits = torch.full((2, length), 100.0, device=device)
    logits[0, -5:], logits[1, 1::2] = 100 + 8e-6, 100 + 8e-6

    out = topk(logits, ints(device, length, length), 4096)

    assert out.tolist() == [[*range(4091), *range(length - 5, length)], list(range(1, 8192, 2))]


@case("topk_indices")
def a_few_ties_all_along_the_row_are_cut_in_column_order(topk, device, form):
    """Up to 128 scores near the cut are ranked one by one. The last rows have theirs at the bottom."""
    length, counts = 5000 if is_interpreted() else 40_000, [2, 100, 127, 128, 129]
    logits = torch.rand(len(counts) + 2, length)
    for row, count in zip(logits, [*counts, 5, 5], strict=True):
        columns = torch.randperm(length)
        row[columns[: 300 - count // 2]] += 2
        row[columns[-count:]] = 1.5
    logits[-2].masked_fill_(logits[-2] <= 1.5, NAN)
    logits[-1].masked_fill_(logits[-1] < 1.5, -INF).masked_fill_(logits[-1] == 1.5, -1e30)
    best_first = logits.nan_to_num(-INF, neginf=-INF).sort(descending=True, stable=True).indices

    out = topk(logits.to(device), ints(device, *[length] * len(logits)), 300)

    assert out.tolist() == best_first[:, :300].sort().values.tolist()


@case("topk_indices")
def hundreds_of_scores_that_a_sample_cannot_tell_apart_are_ranked(topk, device, form):
    """Up to 512 are ranked one by one. The cut takes the first of them, half, all but one, or all."""
    length, k = 1500 if is_interpreted() else 20_000, 600
    cuts = [(512, 1), (511, 255), (512, 511), (512, 512), (513, 256), (513, 513)]
    logits = torch.rand(len(cuts), length)
    for row, (count, taken) in zip(logits, cuts, strict=True):
        columns = torch.randperm(length)
        row[columns[: k - taken]] += 2
        row[columns[-count:]] = 1.5 + 2**-23 * torch.randint(40, (count,))
    best = logits.sort(descending=True, stable=True).indices[:, :k].sort().values

    assert topk(logits.to(device), ints(device, *[length] * len(cuts)), k).tolist() == best.tolist()


@case("topk_indices")
def sorted_rows_and_nearly_whole_rows_are_exact(topk, device, form):
    for length, k in [(3000, 2999), (3000, 750), (129, 128)]:
        ramp = torch.arange(length, device=device) / 7
        logits = torch.stack([ramp, -ramp, ramp**8, ramp.masked_fill(ramp < 2, NAN)])

        out = topk(logits, ints(device, *[length] * 4), k)

        last, numbers = list(range(length - k, length)), max(14, length - k)
        assert out.tolist() == [last, list(range(k)), last, [*range(k - length + numbers), *range(numbers, length)]]


@case("topk_indices")
def positions_become_slots_of_the_named_sequence(topk, device, form):
    logits = torch.arange(12.0, device=device).repeat(4, 1)
    table, ids = ints(device, [7, 2, JUNK], [5, -1, 4]), ints(device, 0, 1, 2, -1)
    starts, ends = ints(device, 3, 0, 0, 0), ints(device, 7, 9, 12, 12)

    out = topk(logits, ends, 5, starts=starts, block_table=table, page_size=3, seq_ids=ids)

    assert out.tolist() == [[21, 22, 23, 6, -1], [-1, -1, 12, 13, 14], [-1] * 5, [-1] * 5]
    assert topk(logits, ends, 2, block_table=table[:0], seq_ids=ids).tolist() == [[-1, -1]] * 4


@case("topk_indices")
def long_and_short_rows_may_lie_side_by_side_in_any_order(topk, device, form):
    long, k = (2100, 8) if is_interpreted() else (150_000, 2048)
    lengths = [0, k, long, long - 7, long // 30, k + 1, long // 3, long, long, 5, long // 8]
    logits = torch.randn(len(lengths), long, device=device)
    logits[2::3].round_()  # so that a row of ties comes before one with none, and after one
    for length, row, picks in zip(lengths, logits, topk(logits, ints(device, *lengths), k), strict=True):
        best = row[:length].sort(descending=True, stable=True).indices[:k].sort().values.tolist()
        assert picks.tolist() == best + [-1] * (k - len(best))


@case("topk_indices")
def rows_that_mislead_a_sample_are_exact(topk, device, form):
    """Samples fall on the best scores or the worst, and a tie at the top ends near k or far from it."""
    length, k = (700, 40) if is_interpreted() else (40_001, 2048)
    column, noise = torch.arange(length), torch.randn(length)
    rows = [noise + 9 * sign * (column % period == 0) for period in (4, 16) for sign in (1, -1)]
    rows += [noise.sort().values, noise.sort(descending=True).values, noise.masked_fill(column % 4 == 0, -INF)]
    rows += [(noise >= noise.topk(count).values[-1]).float() for count in (k - 1, k, k + 1, 3 * k, 4 * k, 4 * k + 1)]
    logits, table = torch.stack(rows), torch.randperm(length, dtype=torch.int32)
    best = logits.sort(descending=True, stable=True).indices[:, :k].sort().values
    paging = {"block_table": table[None].to(device), "page_size": 1, "seq_ids": ints(device, *[0] * len(rows))}

    out = topk(logits.to(device), ints(device, *[length] * len(rows)), k, **paging)

    assert torch.equal(out.cpu(), table[best])


@case("topk_indices")
def every_kind_of_score_is_selected_exactly(topk, device, form):
    sizes = [(18, 4500, 2048), (18, 333, 7)]
    sizes += [] if is_interpreted() else [(18, 40000, 2047), (1, 131072, 2048)]
    sizes += [(9, 1 << 20, 4096), (40, 40000, 2047), (64, 8192, 1)] if device == "cuda" else []
    for tokens, length, k in sizes:
        passes_the_gate("topk_indices", topk, device, {"tokens": tokens, "kv_len": length, "k": k})


def counted_keys(device, count):
    """Key j is j % 5 - 2 in one channel and 1 in another, and has the scale 1 + j % 3."""
    keys, position = torch.zeros(count, 128, device=device), torch.arange(count, device=device)
    keys[:, 77], keys[:, 18] = position % 5 - 2, 1
    return keys.to(E4M3), 1.0 + position % 3


def counting_queries(device, *leading):
    """Three heads, whose logit for `counted_keys` is scale * (3 * max(x, 0) - 2 * max(-x, 0) + 0.5)."""
    q = torch.zeros(*leading, 3, 128, device=device)
    q[..., 0, 77], q[..., 1, 77], q[..., 2, 18] = 1, -2, 4
    return q.to(E4M3), torch.tensor([3, -1, 0.125], device=device).repeat(*leading, 1)


def counted_logits(first, end):
    return [(1 + j % 3) * (3 * max(j % 5 - 2, 0) - 2 * max(2 - j % 5, 0) + 0.5) for j in range(first, end)]


@case("indexer_logits")
def each_token_gets_its_own_range(score, device, form):
    ranges = [(0, 150), (140, 141), (-9, 3), (9, 2), (70, JUNK)]
    (q, weights), (k, scales) = counting_queries(device, 5), counted_keys(device, 150)

    out = score(q, k, scales, weights, *ints(device, *ranges).T.contiguous())

    for row, (start, end) in zip(out.tolist(), ranges, strict=True):
        assert row[max(start, 0) : end] == counted_logits(max(start, 0), min(end, 150))


@case("indexer_logits")
def a_key_with_nan_scores_nan(score, device, form):
    (q, weights), (k, scales) = counting_queries(device, 1), counted_keys(device, 3)
    k.view(torch.uint8)[1, 5] = 0x7F

    assert score(q, k, scales, weights, ints(device, 0), ints(device, 3)).isnan().tolist() == [[False, True, False]]


@case("indexer_logits")
def only_empty_ranges_stay_inside_the_output(score, device, form):
    (q, weights), (k, scales) = counting_queries(device, 3), counted_keys(device, 5)
    out = gate.Guarded(torch.empty(3, 5, device=device), gaps=True)

    score(q, k, scales, weights, ints(device, 0, JUNK, -JUNK), ints(device, 0, JUNK, -JUNK), out=out.tensor)

    assert out.is_intact()


@case("indexer_logits")
def packed_keys_pass_the_gate(score, device, form):
    sizes = [(11, 7, 150)] + ([(32, 301, 5000), (17, 1, 70001), (64, 130, 999)] if device == "cuda" else [(70, 3, 40)])
    for heads, tokens, length in sizes:
        passes_the_gate("indexer_logits", score, device, {"heads": heads, "tokens": tokens, "kv_len": length})


@case("paged_indexer_logits")
def each_new_token_sees_its_own_prefix(score, device, form):
    (q, weights), (k, scales) = counting_queries(device, 3, 3), counted_keys(device, 80)
    pages = torch.cat([k.view(torch.uint8).view(10, -1), scales.view(torch.uint8).view(10, -1)], 1).flip(0)
    table = ints(device, list(range(9, -1, -1)), [9] + [JUNK] * 9, [-JUNK] * 10)

    out = score(q, pages, weights, table, ints(device, 80, 2, -1))

    assert out.shape == (9, 80)
    for row, end in zip(out.tolist(), [78, 79, 80, 0, 1, 2], strict=False):
        assert row[:end] == counted_logits(0, end)


@case("paged_indexer_logits")
def only_empty_sequences_follow_no_page(score, device, form):
    (q, weights), pages = counting_queries(device, 2, 1), torch.zeros(1, 4 * 132, dtype=torch.uint8, device=device)
    out = gate.Guarded(torch.empty(2, 4, device=device), gaps=True)

    score(q, pages, weights, ints(device, [JUNK], [-JUNK]), ints(device, 0, -JUNK), out=out.tensor)

    assert out.is_intact()


@case("paged_indexer_logits")
def paged_keys_pass_the_gate(score, device, form):
    sizes = [(11, 3, 4, 150, 12)]
    sizes += [(32, 8, 13, 9000, 64), (20, 1, 1, 131072, 256), (64, 2, 70, 4096, 64)] if device == "cuda" else []
    sizes += [(32, 1, 700, 131072, 64)] if device == "cuda" else []  # more sequences than blocks at once
    for values in sizes:
        shape = dict(zip(("heads", "q_len", "batch", "kv_len", "page_size"), values, strict=True))
        passes_the_gate("paged_indexer_logits", score, device, shape)


@case("paged_indexer_logits")
def pages_may_start_on_any_word(score, device, form):
    """Some variants decline them. test_compile.py holds that `gather` does not."""
    (q, weights), (k, scales) = counting_queries(device, 1, 2), counted_keys(device, 240)
    for page_size, offset in [(1, 0), (2, 4), (3, 8), (5, 12), (8, 4)]:
        count = 240 // page_size
        pages = torch.cat([part.view(torch.uint8).view(count, -1) for part in (k, scales)], 1).flip(0)
        cache = pages.new_empty(offset + pages.numel())[offset:].view_as(pages).copy_(pages)
        with unless_it_needs("aligned"):
            out = score(q, cache, weights, ints(device, list(range(count))[::-1]), ints(device, 240)).tolist()
            assert [out[0][:239], out[1]] == [counted_logits(0, 239), counted_logits(0, 240)]


@case("paged_indexer_logits")
def pages_of_a_few_keys_pass_the_gate(score, device, form):
    """The long ones give a block several steps."""
    sizes = [(11, 3, 4, 150)] + ([(32, 1, 70, 20000), (64, 2, 1, 163840)] if device == "cuda" else [])
    for values, page_size in itertools.product(sizes, (1, 2, 3, 5)):
        shape = dict(zip(("heads", "q_len", "batch", "kv_len"), values, strict=True), page_size=page_size)
        with unless_it_needs("aligned"):
            passes_the_gate("paged_indexer_logits", score, device, shape)


UNALIGNED_CASES = pages_may_start_on_any_word, pages_of_a_few_keys_pass_the_gate


def counted_cache(device, form):
    """Slot s has 7 * (s + 1) in its first channel of each group. Slots 0 and 6 hold NaN."""
    keys = torch.zeros(8, 576, device=device)
    keys[:, :512:128], keys[:, 575] = 7 * torch.arange(1, 9, device=device)[:, None], 1
    cache = cache_of(keys, form)
    cache.view(torch.uint8)[::6] = 0xFF
    return cache


@case("sparse_mla")
def padding_anywhere_is_skipped_and_repeats_count_twice(attend, device, form):
    """Every score is -2048, so only a mask of minus infinity loses to it."""
    for k, paged in [(1, False), (203, True)]:
        indices = ints(device, -1, 8, -JUNK, JUNK).repeat(3 * k)[: 3 * k].view(3, k).clone()
        indices[1, -1] = 7
        if k > 1:
            indices[2, [0, 140, 141, 202]] = ints(device, 1, 3, 3, 4)
        q, cache = torch.zeros(3, 5, 576, dtype=DTYPES[form["dtype"]], device=device), counted_cache(device, form)
        q[..., 575] = -4096

        out, lse = attend(q, cache.unflatten(0, (2, 4)) if paged else cache, indices, softmax_scale=0.5)

        means, counts = [0, 56, 26.25 * (k > 1)], torch.tensor([0, 1, 4 * (k > 1)])
        assert out[:, :, ::128].tolist() == [[[mean] * 4] * 5 for mean in means] and not out[:, :, 1:128].any()
        torch.testing.assert_close(lse.cpu(), (counts.log() - 2048)[:, None].expand(3, 5), rtol=2**-21, atol=0)


@case("sparse_mla")
def a_pair_of_query_parts_gives_the_same_bits(attend, device, form):
    inputs = problem("sparse_mla").inputs({"heads": 3, "tokens": 2, "k": 40, **form}, device)
    pair = tuple(part.contiguous() for part in inputs["q"].split(512, -1))

    assert all(map(torch.equal, attend(**inputs), attend(**inputs | {"q": pair})))


@case("sparse_mla")
def lists_pass_the_gate(attend, device, form):
    sizes = [(18, 5, 150)]
    if device == "cuda":  # 129 heads leave a paired block with none, and 320 need several groups
        sizes += [*itertools.product((5, 72, 128), (1, 7, 150), (2048, 2051)), (129, 3, 200), (320, 3, 200)]
    for heads, tokens, k in sizes:
        passes_the_gate("sparse_mla", attend, device, {"heads": heads, "tokens": tokens, "k": k, **form})
