"""A GEMM on CPU tensors, and the same with one planted bug each."""

import itertools

import torch

_calls = itertools.count()


def public(kernel):
    """With the arguments of the public function."""
    return lambda x, weight, out, static_weight=False: kernel(x, weight, out)


def right(x, weight, out):
    out.copy_(x.float() @ weight.float().T)


def one_wrong_element(x, weight, out):
    right(x, weight, out)
    out[-1, 5] += 1


def one_nan(x, weight, out):
    right(x, weight, out)
    out[0, 2] = torch.nan


def skips_the_last_column(x, weight, out):
    right(x, weight[:-1], out[:, :-1])


def drops_the_last_product(x, weight, out):
    right(x[:, :-1], weight[:, :-1], out)


def sums_in_16_bits(x, weight, out):
    out.zero_()
    for k in range(x.shape[1]):
        out += x[:, k, None] * weight[:, k]


def writes_before(x, weight, out):
    right(x, weight, out)
    out.as_strided([1], [1], out.storage_offset() - 1).zero_()


def writes_after(x, weight, out):
    right(x, weight, out)
    out.as_strided([1], [1], out[-1, -1].storage_offset() + 1).zero_()


def changes_x(x, weight, out):
    right(x, weight, out)
    x[0, 0] += 1


def changes_weight(x, weight, out):
    right(x, weight, out)
    weight[-1, -1] += 1


def accumulates(x, weight, out):
    out += x.float() @ weight.float().T


def accumulates_unless_nan(x, weight, out):
    out.copy_(out.nan_to_num(0) + x.float() @ weight.float().T)


def varies_by_one_bit(x, weight, out):
    """In the output nearest to zero, where one bit is well within the tolerance."""
    right(x, weight, out)
    out.view(torch.int16)[divmod(int(out.abs().argmin()), out.shape[1])] ^= next(_calls) % 2


def ignores_the_stride_of_x(x, weight, out):
    right(x.as_strided(x.shape, [x.shape[1], 1]), weight, out)


def writes_between_rows(x, weight, out):
    out.as_strided([len(out), out.stride(0)], [out.stride(0), 1])[:-1].zero_()
    right(x, weight, out)


def overflows_in_fp16(x, weight, out):
    right(x * 2**15, weight, out)
    out /= 2**15


def needs_two_rows(x, weight, out):
    if len(x) > 1:
        right(x, weight, out)
