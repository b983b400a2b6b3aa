"""The hard cases that only a GPU has, on every variant: large grids, contexts and caches."""

import pytest
import torch

from tests.ops.far import LARGE


def test_a_batch_above_65535_is_all_computed(gpu_kernels):
    gpu_kernels.check(gpu_kernels.counting([2, 1, 0, 3] * 16500, heads=3, page_size=2, bound=4))


def test_a_long_context_is_read_to_its_end(gpu_kernels, heads):
    gpu_kernels.check(gpu_kernels.counting([131071, 3], heads=heads, q_len=2, bound=131072))


@LARGE
@pytest.mark.parametrize("page_size", [1, 64])
def test_pages_beyond_32_bit_offsets_are_reached(gpu_kernels, heads, page_size, roomy):
    case = gpu_kernels.counting([130, 7], heads=heads, page_size=page_size)
    near, table = case.inputs["kv_cache"], case.inputs["block_table"]
    far = near.new_empty((9 << 30) // near[0].nbytes, *near.shape[1:])  # over 2^32 elements of 16 bits
    far[-len(near) :] = near
    moved = torch.where((table >= 0) & (table < len(near)), table + (len(far) - len(near)), table)
    gpu_kernels.check(case.changed(kv_cache=far, block_table=moved))


def test_one_loose_bound_serves_lengths_of_every_kind(gpu_kernels, heads):
    for lengths in [[1, 1, 1], [5000, 0, 130], [64, 2100, 1]]:
        gpu_kernels.check(gpu_kernels.counting(lengths, heads=heads, bound=131072, pages=100))
