"""The kernels in Triton's interpreter, where a new tensor starts as junk and never as zeros."""

import torch

from tests.interpreter import Interpreted


def run_case(case, folder):
    """In fp16, as the interpreter does not round to bf16 as a GPU does."""
    torch.manual_seed(0)
    case(Interpreted(folder), "cpu", torch.float16)
