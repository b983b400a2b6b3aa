"""The kernels in Triton's interpreter, where a new tensor starts as junk and never as zeros."""

from unittest import mock

import torch

from tests.kernels.interpreter import Interpreted


def run_case(case, folder):
    """In fp16, as the interpreter does not round to bf16 as a GPU does."""
    torch.manual_seed(0)
    with mock.patch.object(torch.Tensor, "new_empty", _filled):
        case(Interpreted(folder), "cpu", torch.float16)


def _filled(tensor, shape, **options):
    return tensor.new_full(shape if isinstance(shape, tuple) else (shape,), 77, **options)
