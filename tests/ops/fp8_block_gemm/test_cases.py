"""Every hard case on the CPU reference, on the Triton kernels in the interpreter, and on each variant on a GPU."""

import pytest
import torch

from autotune.measure import gate
from autotune.runtime.reference.codes import quantized
from tests.covering import space_of
from tests.interpreter import run_trial
from tests.ops.fp8_block_gemm import cases
from tests.ops.fp8_block_gemm.cases import (
    CASES,
    OP,
    PROBLEM,
    Trial,
    odd_sizes_addresses_and_strides_are_honoured,
    whole_numbers,
)

SPACE = space_of(OP)
FORMS = SPACE.op.forms
WITH_MISALIGNED = [*CASES, odd_sizes_addresses_and_strides_are_honoured]
QUANTISING_INSIDE = SPACE.candidate("portable", {"tile_m": 32, "tile_n": 128, "apart": 0, "warps": 4, "stages": 3})


@pytest.mark.parametrize("case", WITH_MISALIGNED)
def test_the_reference(kernels, case):
    for form in FORMS:
        case(Trial(kernels.fp8_block_gemm, "cpu", form))


@pytest.mark.parametrize("case", WITH_MISALIGNED)
def test_in_the_interpreter(process, tmp_path, case):
    """It does not round to bf16 as a GPU does, so it gets the fp16 forms. With no candidate, the fallbacks run."""
    runs = [(None, FORMS[3]), (None, FORMS[1]), (QUANTISING_INSIDE, FORMS[1])]
    if case is cases.each_scale_counts_once_along_a_k_that_goes_round_every_ring:
        del runs[1:]  # it is slow, and all three have the same loop
    for candidate, form in runs if case in CASES else runs[:2]:
        process.call(120, run_trial, case, Trial, OP, form, tmp_path, candidate)


def real_sizes_pass_the_gate(trial):
    """The second has several tiles for each SM, and several bands."""
    for m, n, k in [(16, 2112, 7168), (4300, 2112, 1296)]:
        gate.verify(PROBLEM, trial.function, {"m": m, "n": n, "k": k} | trial.form, trial.device)


@pytest.mark.gpu
@pytest.mark.parametrize("case", [*CASES, real_sizes_pass_the_gate])
@pytest.mark.parametrize("variant", SPACE.variants)
def test_on_a_gpu(gpu_functions, variant, case):
    for function, form in gpu_functions(OP, variant):
        trial = Trial(function, "cuda", form)
        if (variant, case) == ("wgmma", cases.a_last_tile_of_eight_rows_is_computed):
            with pytest.raises(gate.Wrong, match="rows_in_sixteens"):
                case(trial)
        else:
            case(trial)


@pytest.mark.gpu
def test_a_matrix_may_end_in_either_half_of_a_tile_or_of_a_pair_of_tiles(gpu_functions):
    sizes = [(1, 8), (31, 200), (33, 24), (65, 104), (129, 392), (200, 56), (257, 296), (400, 136)]
    for function, form in gpu_functions(OP, "persistent"):
        for m, n in sizes:
            Trial(function, "cuda", form).require_exact(whole_numbers(m, n, 640))


@pytest.mark.gpu
def test_the_package_serves_misaligned_tensors_and_more_tiles_than_a_grid_axis_holds(kernels):
    for trial in (Trial(kernels.fp8_block_gemm, "cuda", form) for form in FORMS):
        odd_sizes_addresses_and_strides_are_honoured(trial)
        trial.require_exact(whole_numbers(65536 * 64 + 1, 8, 16))


@pytest.mark.gpu
def test_the_gates_answer_rounds_x_on_a_gpu_as_on_the_cpu():
    x = torch.randn(64, 7168).bfloat16()
    for there, here in zip(quantized(x.cuda(), ue8m0=False), quantized(x, ue8m0=False), strict=True):
        assert gate.same_bits(there.cpu(), here)
