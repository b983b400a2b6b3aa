"""The hard cases of append_kv_int8. Each takes something that has the function, a device and a dtype."""

import torch

from autotune.measure.gate import Guarded
from tests.tensors import ints

OLD = 77  # what the caches hold beforehand


def codes(kernels, device, values, scales):
    """Of values [tokens, D]. V gets the channels in reverse."""
    k, k_scale = values[None, :, None].to(device), scales[None].to(device)
    caches = torch.full((2, 1, 1, *values.shape), OLD, dtype=torch.int8, device=device)
    kernels.append_kv_int8(k, k.flip(-1), *caches, ints(device, len(values)), k_scale=k_scale, v_scale=k_scale.flip(-1))
    assert torch.equal(caches[0], caches[1].flip(-1))
    return caches[0, 0, 0].cpu()


def halves_go_to_even_and_the_ends_saturate(kernels, device, dtype):
    values = [0.5, 1.5, 2.5, -0.5, -1.5, -2.5, 126.5, 127.5, -127.5, -129, 6e4]
    values += [torch.inf, -torch.inf, torch.nan, -0.0, 3]

    found = codes(kernels, device, torch.tensor([values], dtype=dtype), torch.ones(16))

    assert found.tolist() == [[0, 2, 2, 0, -2, -2, 126, 127, -128, -128, 127, 127, -128, 0, 0, 3]]


def the_division_is_the_true_one(kernels, device, dtype):
    """Each quotient is within an ulp of a half. Rounding the float64 one gives the correctly rounded float32."""
    values = torch.rand(1, 1024, generator=torch.Generator().manual_seed(0)).add(1).to(dtype)
    scales = values[0].float() / (torch.arange(1024) % 127 + 0.5)
    right = (values.double() / scales.double()).float().round()
    assert ((values.float() * (1 / scales)).round() != right).sum() > 20

    assert torch.equal(codes(kernels, device, values, scales).float(), right)


def only_positions_inside_the_cache_are_written(kernels, device, dtype):
    """On slices with poison round them. The narrow heads are not aligned."""
    lengths, capacity = [3, 5, 6, 1, 0, -2, -(2**31)], 6
    for width in (32, 7):
        whole = torch.randint(-128, 128, (2, len(lengths), 3, 2, width), device=device)
        scales = 2.0 ** torch.randint(-3, 3, (2, 2, width), device=device)
        new = (whole * scales[:, None, None]).to(dtype)
        by_token = whole.new_empty((len(lengths), capacity, 2, width), dtype=torch.int8).transpose(1, 2)
        caches = [Guarded(by_token.contiguous(), True), Guarded(by_token, False)]
        right = torch.full((2, *by_token.shape), OLD, device=device)
        for sequence, length in enumerate(lengths):
            for position in range(max(length - 3, 0), length):
                right[:, sequence, :, position] = whole[:, sequence, position - length + 3]
        k, k_scale = (Guarded(tensor[0], True).tensor.copy_(tensor[0]) for tensor in (new, scales))

        targets = [cache.tensor.fill_(OLD) for cache in caches]
        kernels.append_kv_int8(k, new[1], *targets, ints(device, *lengths), k_scale=k_scale, v_scale=scales[1])

        assert torch.equal(torch.stack(targets).long(), right)
        assert all(cache.is_intact() for cache in caches)


CASES = [
    halves_go_to_even_and_the_ends_saturate,
    the_division_is_the_true_one,
    only_positions_inside_the_cache_are_written,
]
