"""The kernels in Triton's interpreter, which needs a process that has not imported Triton yet."""

import torch

from tests.kernels.interpreter import Interpreted


def run_case(case, folder):
    """In fp16, as the interpreter's bf16 product is wrong. Top-k, which has its own tests, runs its reference."""
    case(Interpreted(folder, ops=("qsa_compress", "qsa_scores", "qsa_select")), "cpu", torch.float16)
