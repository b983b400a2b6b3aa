"""The sparse layer's own kernels against their references. Each case runs in the interpreter and on a GPU."""

import torch

from autotune.runtime.layer.schedule import Schedule
from autotune.runtime.reference.codes import E4M3, unpacked_rows
from tests.layer.glue import BOUND, COUNTS, LENGTHS, REFERENCES, assert_near, by_name, copied, inputs_for, prepare


def assert_same_codes(ours, theirs):
    """A value between two codes may go either way."""
    ours, theirs = ours.cpu().view(E4M3).float(), theirs.view(E4M3).float()
    torch.testing.assert_close(ours, theirs, rtol=1 / 8, atol=2**-9)
    assert (ours != theirs).float().mean() < 0.002


def compare(kernels, device, dense, schedule, span, *, heads=3, **flags):
    dense, _ = copied(dense, "cpu")
    plan, (tokens, _), page_size = prepare(REFERENCES, dense, schedule), dense.qkv.shape, dense.kv_cache.shape[1]
    q, kw = (torch.randn(tokens, width).add(0.5).to(dense.qkv.dtype) for width in (heads * 128, 128 + heads))
    planned = plan.turns, plan.places, plan.lengths, dense.cu_seqlens, dense.block_table
    inputs = q.unflatten(1, (heads, 128)), kw, torch.randn(2, 128), *planned
    options = dict(q_len=schedule.q_len, kv_len=schedule.kv_len, page_size=page_size, **flags)
    wanted = by_name("layer_index", REFERENCES.layer_index(*inputs, **options))
    found = kernels.layer_index(*(tensor.to(device) for tensor in inputs), **options)
    found = by_name("layer_index", [tensor.cpu() for tensor in found])

    assert wanted.ends.shape[1] == span
    for name in ("slots", "rows", "group_lengths", "ends", "seq_ids"):
        assert getattr(found, name).tolist() == getattr(wanted, name).tolist(), name
    used = torch.arange(wanted.group_table.shape[1]) * page_size < wanted.group_lengths[:, None]
    assert torch.equal(found.group_table[used], wanted.group_table[used])
    assert_near(found.keys[wanted.slots >= 0], wanted.keys[wanted.slots >= 0])
    assert_same_codes(*(one.codes.view(torch.uint8)[wanted.ends > 0] for one in (found, wanted)))
    torch.testing.assert_close(found.weights[wanted.ends > 0], wanted.weights[wanted.ends > 0], rtol=1e-5, atol=0)


def groups_of_an_awkward_batch(kernels, device, dtype):
    compare(kernels, device, inputs_for(COUNTS, LENGTHS, dtype), Schedule(BOUND, 4), 2)


def a_decode_step_with_interleaved_pairs_and_more_heads_than_one_program_takes(kernels, device, dtype):
    inputs = inputs_for([1, 0, 1], [9, 5, 20], dtype)
    compare(kernels, device, inputs, Schedule(BOUND, 1), 1, heads=20, interleaved=True, ue8m0=True)


def keys_and_queries_with_no_hadamard_transform(kernels, device, dtype):
    compare(kernels, device, inputs_for(COUNTS, LENGTHS, dtype), Schedule(BOUND, 4), 2, hadamard=False)


def more_pages_than_one_planner_copies(kernels, device, dtype):
    inputs = inputs_for([5], [1030], dtype, page_size=1, width=1040)
    compare(kernels, device, inputs, Schedule(1040, 5), 4)


def a_table_so_wide_that_the_planners_take_turns(kernels, device, dtype):
    """The long sequence needs a third turn on a card of up to 132 SMs."""
    inputs = inputs_for([1, 1], [3, 750_000], dtype, page_size=1, width=64)
    table = torch.arange(3_000_000).int().view(2, -1) % 127
    compare(kernels, device, inputs._replace(block_table=table), Schedule(750_000, 1), 1)


def the_layer_writes_656_byte_rows(kernels, device, dtype):
    inputs, schedule = inputs_for([2, 1], [7, 1], dtype), Schedule(BOUND, 2)
    pools = [torch.full((len(inputs.kv_cache), 4, 672), 3, dtype=torch.uint8, device=on) for on in (device, "cpu")]
    ours, theirs = (copied(inputs, pool.device)[0]._replace(kv_cache=pool[:, 1:, 16:]) for pool in pools)
    prepare(kernels, ours, schedule)
    prepare(REFERENCES, theirs, schedule)
    found, wanted = ours.kv_cache.cpu(), theirs.kv_cache
    assert int((wanted != 3).any(-1).sum()) == 3 and (pools[0][:, 0] == 3).all() and (pools[0][..., :16] == 3).all()
    assert_same_codes(found[..., :512], wanted[..., :512])
    assert torch.equal(found[..., 512:528], wanted[..., 512:528])
    rotary = (unpacked_rows(rows, torch.bfloat16)[..., 512:] for rows in (found, wanted))
    assert_near(*rotary, share=0.01 if device == "cuda" else 1)  # the interpreter truncates to bf16


CASES = [
    groups_of_an_awkward_batch,
    a_decode_step_with_interleaved_pairs_and_more_heads_than_one_program_takes,
    keys_and_queries_with_no_hadamard_transform,
    more_pages_than_one_planner_copies,
    a_table_so_wide_that_the_planners_take_turns,
    the_layer_writes_656_byte_rows,
]
