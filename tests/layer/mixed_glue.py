"""The kernels of a mixed call against their references. Each case runs in the interpreter and on a GPU."""

import functools

import torch

from autotune.runtime.layer.schedule import Schedule
from autotune.runtime.ops.decode_groups import group_count
from tests.layer.glue import BOUND, COUNTS, LENGTHS, REFERENCES, by_name, compare, inputs_for
from tests.ops.examples import Example, agree
from tests.ops.far import FAR_BYTES, unreached
from tests.tensors import ints, on, unbacked, whole_numbers


def mixed(total, chunk, passes, decode_len, **others):
    return Schedule(BOUND, 4, total, chunk, passes, True, decode_len, **others)


def each_sequence_is_planned_for_one_form(kernels, device, dtype):
    """The prefills have 9 and 20 keys, and one between them has 1."""
    for schedule, absorbed in [
        (mixed(30, 30, 1, 1), [0, 0, 1, 0, 0, 0, 0]),
        (mixed(29, 7, 6, 2), [0, 0, 1, 0, 1, 0, 0]),
        (mixed(0, 0, 0, 4, span=3), [9, 0, 1, 0, 1, 20, 0]),
        (mixed(28, 28, 1, 2, span=3, is_loose=True), [0, 0, 1, 0, 1, 20, 0]),  # the second finds no room
        (mixed(8, 4, 3, 1, span=3, is_loose=True), [9, 0, 1, 0, 0, 20, 0]),  # one that could never fit takes none
    ]:
        assert (
            compare(kernels, device, inputs_for(COUNTS, LENGTHS, dtype), schedule).decode_lengths.tolist() == absorbed
        )


def room_is_counted_across_the_steps_of_a_plan(kernels, device, dtype):
    counts = [{3: 2, 5: 1, 128: 2, 131: 2}.get(sequence, 0) for sequence in range(132)]
    inputs = inputs_for(counts, [6] * 132, dtype, q_rank=0, width=2)
    plan = compare(kernels, device, inputs, Schedule(6, 2, 17, 3, 7, True, 1, span=2, is_loose=True))
    assert plan.decode_lengths.nonzero().flatten().tolist() == [5, 131]
    assert plan.queries[:, [0, -1]].tolist() == [[2, 7], [2, 4], [2, 7], [5, 7], *[[0, 0]] * 3]


def ragged_tokens_are_cut_into_groups(kernels, device, dtype):
    """The longest row of the table takes several programs, and several steps of each."""
    offsets, lengths = torch.tensor([2, *COUNTS, 9]).cumsum(0).int(), ints("cpu", *LENGTHS, 5000)
    table, tokens = torch.randint(1 << 30, (len(lengths), 5008), dtype=torch.int32)[:, 3:], int(offsets[-1]) + 2
    for span, page_size, first, causal in [(1, 16, 0, True), (3, 1, 0, True), (4, 3, 5, False), (64, 5000, 0, True)]:
        given = dict(block_table=table, cu_seqlens=offsets, seq_lens=lengths, tokens=tokens, kv_len=5000, span=span)
        given |= dict(page_size=page_size, first=first, groups=group_count(tokens, 8, span) - first, causal=causal)
        found = by_name("decode_groups", [one.cpu() for one in kernels.decode_groups(**on(device, given))])
        wanted = by_name("decode_groups", REFERENCES.decode_groups(**given))
        assert torch.equal(found.sources, wanted.sources) and torch.equal(found.lengths, wanted.lengths)
        used = torch.arange(wanted.table.shape[1]) * page_size < wanted.lengths[:, None]
        assert torch.equal(found.table[used], wanted.table[used])
        assert first or wanted.sources[wanted.sources >= 0].tolist() == [*range(2, tokens - 2)]


def absorb_call(dtype, heads, width, is_back, groups=44):
    """The last two groups that have a length straddle a tile, and their tokens lie beyond it."""
    sources, lengths = torch.full((groups, 3), -1).int(), torch.zeros(groups).int()
    for group, tokens in {0: [4, 2, 0], 1: [-1, 6, 5], 10: [-1, -1, 1], 21: [-1, -1, 3]}.items():
        sources[group], lengths[group] = ints("cpu", *tokens), group != 1
    (x_rows, x_width), (out_rows, out_width) = [(8, width + 64), (3 * groups, 576)]
    if is_back:
        (x_rows, x_width), (out_rows, out_width) = [(3 * groups, 512), (8, width)]
    x, weight = (
        whole_numbers(x_rows, heads, 8 + x_width, dtype=dtype),
        whole_numbers(heads, 8 + width, 512, dtype=dtype),
    )
    out = torch.full((out_rows, heads, out_width), 0.5, dtype=dtype)
    return dict(x=x[..., 8:], weight=weight[:, 8:], sources=sources, lengths=lengths, is_back=is_back, out=out)


def only_groups_with_a_length_are_absorbed(kernels, device, dtype):
    for heads, width, is_back, groups in [
        (2, 128, False, 44),
        (1, 192, False, 22),
        (2, 128, True, 44),
        (3, 256, True, 900),
    ]:
        given = absorb_call(dtype, heads, width, is_back, groups)
        found = kernels.layer_absorb(**on(device, given | {"out": given["out"].clone()}))
        assert torch.equal(found.cpu(), REFERENCES.layer_absorb(**given))
        assert int((given["out"] != 0.5).any(2).any(1).sum()) == (5 if is_back else 9)


def expand_call(dtype, kv_dtype, page_size, counts, n):
    """Unused pages hold NaN, and there is room for far more rows than there are."""
    starts, width = [5, 0, 0, 70][: len(counts)], -(-(max(counts) + 70) // page_size)
    cache = whole_numbers(len(counts) * width + 1, 2, page_size, 576, dtype=kv_dtype or dtype)[:, 1]
    cache[0] = torch.nan
    return dict(
        kv_cache=cache, block_table=torch.randperm(len(counts) * width).int().view(-1, width) + 1,
        cu_seqlens=torch.tensor([0, *counts]).cumsum(0).int(), starts=ints("cpu", *starts),
        weight=whole_numbers(n, 520, dtype=dtype)[:, 8:], rows=900,
    )  # fmt: skip


def expanded(kernels, device, given):
    n, dtype = len(given["weight"]), given["weight"].dtype
    room = {name: torch.full((900, width), 0.25, dtype=dtype) for name, width in (("out", n), ("rope", 64))}
    return torch.cat(kernels.layer_expand(**on(device, given | room)), 1).cpu()


def only_the_rows_that_there_are_get_expanded(kernels, device, dtype):
    """448 columns end within a tile."""
    for kv_dtype, kv_scale, page_size, counts, n in [
        (None, None, 1, [3, 0, 130, 124], 448), (None, None, 64, [0, 0], 256),
        (torch.float8_e4m3fn, 0.5, 5, [128], 256), (torch.float8_e4m3fn, torch.tensor(2.0), 16, [1, 2], 256),
    ]:  # fmt: skip
        given = expand_call(dtype, kv_dtype, page_size, counts, n) | {"kv_scale": kv_scale}
        assert torch.equal(expanded(kernels, device, given), expanded(REFERENCES, "cpu", given))


def a_row_outside_the_cache_gets_nan(kernels, device, dtype):
    given = expand_call(dtype, None, 4, [3, 8], 256)
    given["block_table"][1] = ints("cpu", -1, 1 << 30).repeat(10)
    assert expanded(kernels, device, given)[:, -64:].isnan().all(1).nonzero().flatten().tolist() == [*range(3, 11)]


def offsets_beyond_32_bits_are_reached(kernels, device, dtype):
    """`sources` must be dense, like the outputs of layer_expand."""
    memory = unbacked(FAR_BYTES) if device == "cpu" else torch.empty(FAR_BYTES, dtype=torch.uint8, device=device)
    ways = [("layer_absorb", absorb_call(dtype, 2, 128, is_back, 22)) for is_back in (False, True)]
    for op, given in [*ways, ("layer_expand", expand_call(dtype, None, 16, [3, 0, 2, 9], 256) | {"rows": 14})]:
        function, given = getattr(kernels, op), on(device, given)
        plans = {name: given.pop(name) for name in ("sources",) if name in given}
        function = functools.partial(function, **plans)
        one = Example(op, given | (dict(out=None, rope=None) if op == "layer_expand" else {}))
        assert not unreached(function, one, functools.partial(agree, wanted=one.copy().run(function), junk={}), memory)


CASES = [
    each_sequence_is_planned_for_one_form,
    room_is_counted_across_the_steps_of_a_plan,
    ragged_tokens_are_cut_into_groups,
    only_groups_with_a_length_are_absorbed,
    only_the_rows_that_there_are_get_expanded,
    a_row_outside_the_cache_gets_nan,
    offsets_beyond_32_bits_are_reached,
]
