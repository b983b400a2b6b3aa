"""merge_states on the CPU, in the interpreter and on a GPU."""

import pytest
import torch

from tests.interpreter import run_case
from tests.ops.merge_states.cases import MERGES
from tests.tensors import DEVICES, zeros


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", MERGES)
def test_in_the_package(kernels, device, case):
    for dtype in (torch.bfloat16, torch.float16):
        case(kernels, device, dtype)


@pytest.mark.parametrize("case", MERGES)
def test_in_the_interpreter(process, tmp_path, case):
    process.call(120, run_case, case, tmp_path)


def test_an_output_may_be_a_part_but_not_lie_a_row_into_it(kernels):
    rows, lse = zeros(5, 2, 8), torch.zeros(4, 2)
    kernels.merge_states(rows[:4], lse, zeros(4, 2, 8), lse, out=rows[:4])
    with pytest.raises(ValueError, match="out shares memory with out_a"):
        kernels.merge_states(rows[:4], lse, zeros(4, 2, 8), lse, out=rows[1:])
