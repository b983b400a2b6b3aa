"""Cases on the Triton fallbacks in the interpreter, which needs a process that has not imported Triton yet."""

import torch

from tests.kernels.interpreter import Interpreted
from tests.prefill.cases import Trial


def run_attention(case, form, folder):
    case(Trial(Interpreted(folder).mla_prefill, "cpu", form))


def run_merge(case, folder):
    case(Interpreted(folder).merge_states, "cpu", torch.float16)
