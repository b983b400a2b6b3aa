"""Checks with known answers, which the CPU reference, the interpreted kernels and the GPU must all pass.

Each takes the two functions as `kernels`, a device and the activations' dtype.
"""

import itertools

import torch

E4M3 = torch.float8_e4m3fn
BLANK = 7


def ints(device, *values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def window(device, dtype, shape, shift):
    """A view with gaps after every row and page, `shift` elements off alignment, and the whole buffer."""
    whole = torch.full([size + 1 for size in shape[:-1]] + [shape[-1] + 32 + shift], BLANK, dtype=dtype, device=device)
    return whole[*(slice(size) for size in shape[:-1]), 16 + shift : 16 + shift + shape[-1]], whole


def append_fills_its_slots_and_nothing_else(kernels, device, dtype):
    for page_size, shift in [(1, 0), (3, 1), (64, 0)]:
        cache, whole = window(device, dtype, (5, page_size, 576), shift)
        last = 5 * page_size - 1
        slots = [last, -1, 0, last + 1, 2**31 - 1, -(2**31), page_size + page_size // 2]
        rows = window(device, dtype, (len(slots), 576), shift)[0].normal_()
        answer, whole_answer = window(device, dtype, cache.shape, shift)
        answer[4, -1], answer[0, 0], answer[1, page_size // 2] = rows[0], rows[2], rows[6]

        kernels.append_mla(rows[:, :512], rows[:, 512:].clone(), cache, ints(device, *slots))

        assert torch.equal(whole, whole_answer)


def append_rounds_every_16_bit_number_as_torch_does(kernels, device, dtype):
    rows = torch.arange(114 * 576).short().view(dtype).view(114, 576)
    slots = torch.arange(114, dtype=torch.int32, device=device)
    for scale, on_device, shift in [(1.0, False, 0), (0.37, True, 1), (3e-5, False, 0)]:
        cache, given = window(device, torch.uint8, (2, 57, 576), shift)[0], torch.tensor(scale, device=device)

        kernels.append_mla(*rows.to(device).split(512, 1), cache, slots, kv_scale=given if on_device else scale)

        answer = (rows.float() / torch.tensor(scale)).clamp(-448, 448).to(E4M3).view(torch.uint8)
        stored, nan = cache.cpu().reshape(114, 576), rows.isnan()
        assert torch.equal(stored[~nan], answer[~nan])
        assert stored[nan].view(E4M3).float().isnan().all()


def append_rounds_ties_to_even_and_saturates(kernels, device, dtype):
    pairs = {34: 32, 38: 40, 2**-9: 0, 3 * 2**-9: 2**-7, 1000: 896, -torch.inf: -896}
    rows, cache = torch.zeros(1, 576, dtype=dtype), torch.zeros(1, 1, 576, device=device).to(E4M3)
    rows[0, -len(pairs) :] = torch.tensor(list(pairs))

    kernels.append_mla(*rows.to(device).split(512, 1), cache, ints(device, 0), kv_scale=2.0)

    assert (2 * cache.float())[0, 0, -len(pairs) :].tolist() == list(pairs.values())


def gather_packs_each_sequence_from_its_start(kernels, device, dtype):
    lengths, junk = [0, 9, 0, 0, 1, 12, 0], 2**31 - 1
    bounds = list(itertools.accumulate(lengths, initial=1))
    for page_size, shift, starts in [(1, 0, None), (5, 1, [junk, 4, -3, 0, 10, 3, 0]), (64, 0, [0, 60, 0, 0, 7, 0, 0])]:
        cache = window(device, dtype, (40, page_size, 576), shift)[0].normal_()
        table = torch.full((len(lengths), 20), junk, dtype=torch.int32)
        (out, whole), (answer, whole_answer) = (window(device, dtype, (bounds[-1] + 3, 576), shift) for _ in range(2))
        free = torch.randperm(40).tolist()
        for b, length in enumerate(lengths):
            for i in range(length):
                entry, offset = divmod(i + (starts[b] if starts else 0), page_size)
                table[b, entry] = free.pop() if table[b, entry] == junk else table[b, entry]
                answer[bounds[b] + i] = cache[table[b, entry], offset]
        table, first = table.to(device)[:, :16], starts and ints(device, *starts)

        assert kernels.gather_mla(cache, table, ints(device, *bounds), starts=first, out=out) is out

        assert torch.equal(whole, whole_answer)


def gather_reads_zeros_outside_the_table_and_the_cache(kernels, device, dtype):
    cache = window(device, dtype, (2, 2, 576), 0)[0].fill_(1)
    table = torch.tensor([[1, -1, 2, 0, 0], [0] * 5], dtype=torch.int32, device=device)[:, :4]
    out, whole = window(device, dtype, (12, 576), 0)

    kernels.gather_mla(cache, table, ints(device, 0, 10, 99), starts=ints(device, -1, 7), out=out)

    assert out[:, -1].tolist() == [0, 1, 1, 0, 0, 0, 0, 1, 1, 0, 1, 0]
    assert (whole[12] == BLANK).all()


def gather_widens_every_e4m3_code(kernels, device, dtype):
    codes = torch.arange(2 * 576).byte().view(2, 576)
    for scale, on_device, shift in [(1.0, False, 0), (0.37, True, 1)]:
        cache = window(device, torch.uint8, (1, 2, 576), shift)[0].copy_(codes)
        out, given = torch.empty(2, 576, dtype=dtype, device=device), torch.tensor([scale], device=device)

        kernels.gather_mla(
            cache, ints(device, [0]), ints(device, 0, 2), kv_scale=given if on_device else scale, out=out
        )

        answer = (codes.view(E4M3).float() * torch.tensor(scale)).to(dtype)
        torch.testing.assert_close(out.cpu(), answer, rtol=0, atol=0, equal_nan=True)


def offsets_beyond_32_bits_reach_the_far_page(kernels, device, dtype):
    """The pages between are never touched, so on a CPU they take no memory."""
    stride = 2**30 + 1024
    cache = torch.empty(2 * stride + 576, dtype=torch.uint8, device=device).as_strided((3, 1, 576), (stride, 576, 1))
    rows, out = (torch.full((1, 576), value, dtype=dtype, device=device) for value in (3, 0))

    kernels.append_mla(rows[:, :512], rows[:, 512:], cache, ints(device, 2), kv_scale=1.0)
    kernels.gather_mla(cache, ints(device, [2]), ints(device, 0, 1), kv_scale=1.0, out=out)

    assert torch.equal(cache[2].view(E4M3).to(dtype), rows)
    assert torch.equal(out, rows)


CASES = [
    append_fills_its_slots_and_nothing_else,
    append_rounds_every_16_bit_number_as_torch_does,
    append_rounds_ties_to_even_and_saturates,
    gather_packs_each_sequence_from_its_start,
    gather_reads_zeros_outside_the_table_and_the_cache,
    gather_widens_every_e4m3_code,
    offsets_beyond_32_bits_reach_the_far_page,
]
