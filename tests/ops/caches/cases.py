"""Checks with known answers, which the CPU reference, the interpreted kernels and the GPU must all pass.

Each takes the functions as `kernels`, a device and the activations' dtype.
"""

import itertools
import math
import struct

import torch

from tests.tensors import E4M3, ints

BLANK = 7
OPS = ("append_mla", "gather_mla", "quantize_fp8", "append_indexer_k")


def window(device, dtype, shape, shift):
    """A view with gaps after every row and page, `shift` elements off alignment, and the whole buffer."""
    whole = torch.full([size + 1 for size in shape[:-1]] + [shape[-1] + 32 + shift], BLANK, dtype=dtype, device=device)
    return whole[*(slice(size) for size in shape[:-1]), 16 + shift : 16 + shift + shape[-1]], whole


def append_fills_its_slots_and_nothing_else(kernels, device, dtype):
    for page_size, shift in [(1, 0), (3, 1), (64, 0)]:
        cache, whole = window(device, dtype, (5, page_size, 576), shift)
        last = 5 * page_size - 1
        slots = [last, -1, 0, -2, -page_size, -(2**31), page_size + page_size // 2]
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


def quantize_scales_each_group_by_its_largest_value(kernels, device, dtype):
    for width, shift, ue8m0 in [(384, 0, False), (300, 1, False), (384, 0, True), (1, 0, True)]:
        x = window(device, dtype, (2, 5, width), shift)[0].normal_()
        x[0, 0], x[0, 1, 0], x[0, 2, :128], x[1, 0, -1] = 0, 448, 1e-6, torch.nan
        for given in (x, x[1], x[0, 1]):
            codes, scales = (part.cpu() for part in kernels.quantize_fp8(given, ue8m0=ue8m0))

            groups = given.float().cpu().split(128, -1)
            answer = torch.stack([group.nan_to_num().abs().amax(-1) for group in groups], -1).clamp(min=1e-4) / 448
            answer = answer.double().log2().ceil().exp2().float() if ue8m0 else answer
            assert codes.dtype == E4M3 and torch.equal(scales, answer)
            rounded = torch.cat([group / answer[..., i, None] for i, group in enumerate(groups)], -1).to(E4M3)
            torch.testing.assert_close(codes.float(), rounded.float(), rtol=0, atol=0, equal_nan=True)


def quantize_fills_given_outputs_and_nothing_else(kernels, device, dtype):
    for shape in [(3, 256), (2, 3, 256)]:
        x = torch.full(shape, -896, dtype=dtype, device=device)
        out, all_codes = window(device, torch.uint8, shape, 0)
        scales, all_scales = window(device, torch.float32, (*shape[:-1], 2), 0)

        kernels.quantize_fp8(x, out=out, scales=scales)

        assert (out.view(E4M3).float() == -448).all() and (scales == 2).all()
        assert (all_codes != BLANK).sum() == out.numel() and (all_scales != BLANK).sum() == scales.numel()


def an_indexer_page_has_its_codes_and_then_its_scales(kernels, device, dtype):
    for page_size, shift, label in [(64, 0, (-1,)), (4, 0, (4, 1, 132)), (3, 4, (3, 132))]:
        cache, whole = window(device, torch.uint8, (3, page_size * 132), shift)
        k = torch.tensor([[336.0], [1], [-7], [1], [1]], dtype=dtype, device=device).repeat(1, 128)
        slots = ints(device, 3 * page_size - 1, -1, 1, -2, -(2**31))
        answer, whole_answer = window(device, torch.uint8, cache.shape, shift)
        for page, offset, code, scale in [(2, page_size - 1, 0x7E, 0.75), (0, 1, 0xFE, 1 / 64)]:
            answer[page, 128 * offset :][:128] = code
            answer[page, 128 * page_size + 4 * offset :][:4] = torch.tensor(list(struct.pack("<f", scale)))

        kernels.append_indexer_k(k, cache.unflatten(1, label), slots)
        assert torch.equal(whole, whole_answer)

        kernels.append_indexer_k(k, cache, slots, ue8m0=True)
        assert struct.unpack("<f", bytes(cache[2, -4:].tolist())) == (1.0,)


def a_656_byte_row_has_codes_scales_and_bf16(kernels, device, dtype):
    cache, whole = window(device, torch.uint8, (2, 3, 656), 0)
    latent = torch.tensor([[448.0, -3, 0, 480]], dtype=dtype, device=device).repeat_interleave(128, 1).repeat(2, 1)
    rope = torch.full((2, 64), -1.5, dtype=dtype, device=device)
    scales = struct.pack("<4f", 1, 2**-7, 2 ** math.ceil(math.log2(1e-4 / 448)), 2)

    kernels.append_mla(latent, rope, cache, ints(device, -1, 4))

    codes = b"".join(bytes([code]) * 128 for code in (0x7E, 0xFC, 0, 0x77))
    assert bytes(cache[1, 1].tolist()) == codes + scales + b"\xc0\xbf" * 64
    assert (whole != BLANK).sum() == 656


def gather_multiplies_each_group_by_its_own_scale(kernels, device, dtype):
    codes, scales = torch.randn(6, 512).mul(50).to(E4M3), torch.rand(6, 4) + 0.01
    rope = torch.randn(6, 64).bfloat16()
    rows = torch.cat([part.view(torch.uint8) for part in (codes, scales, rope)], 1)
    cache = window(device, torch.uint8, (2, 3, 656), 0)[0].copy_(rows.view(2, 3, 656))
    out = torch.ones(7, 576, dtype=dtype, device=device)

    kernels.gather_mla(cache, ints(device, [0, 1]), ints(device, 0, 6), out=out)

    answer = torch.cat([codes.float() * scales.repeat_interleave(128, 1), rope.float()], 1)
    assert torch.equal(out[:6].cpu(), answer.to(dtype)) and (out[6] == 1).all()


def the_largest_fp16_values_come_back_finite(kernels, device, dtype):
    cache = torch.zeros(1, 1, 656, dtype=torch.uint8, device=device)
    rows, out = (torch.full((1, 576), value, dtype=dtype, device=device) for value in (-65504, 0))

    kernels.append_mla(*rows.split(512, 1), cache, ints(device, 0))
    kernels.gather_mla(cache, ints(device, [0]), ints(device, 0, 1), out=out)

    torch.testing.assert_close(out, rows, rtol=2**-4, atol=0)


def a_batch_of_only_padding_writes_nothing(kernels, device, dtype):
    rows, slots = torch.ones(1, 576, dtype=dtype, device=device), ints(device, -1)
    cache, pages = (torch.zeros(shape, dtype=torch.uint8, device=device) for shape in [(1, 2, 656), (1, 264)])

    kernels.append_mla(*rows.split(512, 1), cache, slots)
    kernels.append_indexer_k(rows[:, :128], pages, slots)

    assert not cache.any() and not pages.any()


CASES = [
    the_largest_fp16_values_come_back_finite,
    a_batch_of_only_padding_writes_nothing,
    quantize_scales_each_group_by_its_largest_value,
    quantize_fills_given_outputs_and_nothing_else,
    an_indexer_page_has_its_codes_and_then_its_scales,
    a_656_byte_row_has_codes_scales_and_bf16,
    gather_multiplies_each_group_by_its_own_scale,
    append_fills_its_slots_and_nothing_else,
    append_rounds_every_16_bit_number_as_torch_does,
    append_rounds_ties_to_even_and_saturates,
    gather_packs_each_sequence_from_its_start,
    gather_widens_every_e4m3_code,
]
