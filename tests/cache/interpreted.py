"""The kernels in Triton's interpreter."""

import torch

from tests.kernels.interpreter import Interpreted


def run_case(case, folder):
    """In fp16, as the interpreter does not round to bf16 as a GPU does."""
    case(Interpreted(folder), "cpu", torch.float16)
