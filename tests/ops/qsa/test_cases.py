"""Every hard case on the CPU reference, on the Triton kernels in the interpreter, and on a GPU."""

import pytest
import torch

from autotune.measure import gate
from autotune.ops.problem import problem
from tests.interpreter import error_in_the_gate, run_case
from tests.ops.qsa.cases import CASES
from tests.ops.qsa.sample import CANDIDATES, small_shape
from tests.tensors import DEVICES


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", CASES)
def test_the_package(kernels, case, device):
    for dtype in (torch.bfloat16, torch.float16):
        case(kernels, device, dtype)


@pytest.mark.parametrize("case", CASES)
def test_in_the_interpreter(process, tmp_path, case):
    """Top-k, which has its own tests, runs its reference."""
    process.call(120, run_case, case, tmp_path, ("qsa_compress", "qsa_scores", "qsa_select"))


@pytest.mark.parametrize("candidate", CANDIDATES, ids=str)
def test_each_config_passes_the_gate_in_the_interpreter(process, tmp_path, candidate):
    shape = small_shape(candidate, "fp16", batch=2, kv_len=600 if candidate.variant == "portable" else 150)
    assert process.call(120, error_in_the_gate, candidate, shape, tmp_path, "qsa_scores") < 1e-6


@pytest.mark.parametrize("kv_len", [1, 3, 4])
def test_the_least_bounds_pass_the_gate_in_the_interpreter(process, tmp_path, kv_len):
    shape = small_shape(CANDIDATES[0], "fp16", q_len=1, batch=2, kv_len=kv_len)
    assert process.call(120, error_in_the_gate, CANDIDATES[0], shape, tmp_path, "qsa_scores") < 1e-5


def test_the_gate_refuses_an_error_of_one_fp16_rounding(kernels):
    def with_a_rounded_weight(norm_weight, **arguments):
        kernels.qsa_scores(norm_weight=(norm_weight.float() * 1.0003).half(), **arguments)

    shape = small_shape(CANDIDATES[0], "fp16")
    assert gate.verify(problem("qsa_scores"), kernels.qsa_scores, shape, "cpu") < 1e-6
    with pytest.raises(gate.Wrong, match="values are wrong: out"):
        gate.verify(problem("qsa_scores"), with_a_rounded_weight, shape, "cpu")
