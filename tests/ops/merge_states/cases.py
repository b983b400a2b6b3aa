"""The hard cases of merge_states. Each takes something that has the function, a device and a dtype."""

import math

import torch

INF, NAN = torch.inf, torch.nan


def parts_count_by_their_lse_and_empty_ones_not_at_all(kernels, device, dtype):
    lse_a = torch.tensor([0, 5e4, -5e4, 2, -INF, INF, 3, INF, -INF], device=device)
    lse_b = torch.tensor([math.log(3), 5e4, -5e4 - 200, -INF, 4, 4, INF, -INF, -INF], device=device)
    out_a, out_b = (torch.where(lse.isinf(), NAN, value).to(dtype) for lse, value in ((lse_a, 1), (lse_b, 5)))

    out, lse = kernels.merge_states(out_a[:, None].repeat(1, 8), lse_a, out_b[:, None].repeat(1, 8), lse_b)

    assert out.tolist() == [[value] * 8 for value in (4, 3, 1, 1, 5, 5, 1, 0, 0)]
    expected = torch.tensor([math.log(4), 5e4 + math.log(2), -5e4, 2, 4, 4, 3, -INF, -INF], device=device)
    torch.testing.assert_close(lse, expected)


def a_nan_lse_is_not_hidden(kernels, device, dtype):
    ones = torch.ones(3, 8, dtype=dtype, device=device)
    lse_a, lse_b = torch.tensor([[NAN, 0, NAN], [0, NAN, -INF]], device=device)
    assert all(result.isnan().all() for result in kernels.merge_states(ones, lse_a, ones, lse_b))


def any_leading_dimensions_widths_and_strides_work_in_place(kernels, device, dtype):
    for *leading, width in [(512,), (19, 3, 128), (2, 3, 5, 200), (2, 2, 1, 3, 7)]:
        out_a, out_b = torch.randn(2, *leading, 2 * width, device=device).to(dtype)[..., :width]
        lse_a = torch.randn(leading[::-1], device=device).permute(list(reversed(range(len(leading)))))
        lse_b = torch.randn(leading, device=device)
        share = (lse_a - lse_b).sigmoid()[..., None]
        expected = (share * out_a + (1 - share) * out_b).to(dtype), lse_a.logaddexp(lse_b)

        torch.testing.assert_close(kernels.merge_states(out_a, lse_a, out_b, lse_b), expected)
        kernels.merge_states(out_a, lse_a, out_b, lse_b, out=out_a, lse=lse_a)
        torch.testing.assert_close((out_a, lse_a), expected)


MERGES = [
    parts_count_by_their_lse_and_empty_ones_not_at_all,
    a_nan_lse_is_not_hidden,
    any_leading_dimensions_widths_and_strides_work_in_place,
]
