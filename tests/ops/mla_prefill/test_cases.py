"""Every hard case on the CPU reference, on the Triton kernels in the interpreter, and on each variant on a GPU."""

import math

import pytest
import torch

from autotune.measure import gate
from tests.covering import space_of
from tests.interpreter import run_trial
from tests.ops.mla_prefill.cases import (
    CASES,
    PROBLEM,
    Trial,
    odd_addresses_and_strides_are_honoured,
    offsets,
    require,
)

SPACE = space_of("mla_prefill")
FORMS = SPACE.op.forms
WITH_MISALIGNED = [*CASES.values(), odd_addresses_and_strides_are_honoured]


@pytest.mark.parametrize("case", WITH_MISALIGNED)
def test_the_reference(kernels, case):
    for form in FORMS:
        case(Trial(kernels.mla_prefill, "cpu", form))


@pytest.mark.parametrize(("turn", "case"), list(enumerate(WITH_MISALIGNED)))
def test_in_the_interpreter(process, tmp_path, turn, case):
    """Its bf16 product is wrong, and it is slow, so the cases take turns at the other forms."""
    form = FORMS[2] if "scales" in case.__name__ else [FORMS[1], FORMS[5], FORMS[2], FORMS[4]][turn % 4]
    process.call(120, run_trial, case, Trial, "mla_prefill", form, tmp_path)


def real_sizes_pass_the_gate(trial):
    for heads, batch, q_len, tokens in [(16, 1, 2048, 2048), (20, 40, 700, 9000)]:
        sizes = {"heads": heads, "batch": batch, "q_len": q_len, "kv_len": q_len + 300, "tokens": tokens}
        gate.verify(PROBLEM, trial.function, sizes | trial.form, "cuda")


def heads_whose_keys_outgrow_the_l2_cache_go_in_uneven_sections(trial):
    q, k, v = trial.zeros(130, 18_000, heads=5)
    values = torch.arange(1.0, 6)

    found = trial.attend(q, k, v + values[:, None], offsets([130]), offsets([18_000]), causal=False)

    require(found, values, math.log(18_000))


def more_sequences_than_a_grid_axis_holds(trial):
    q, k, v = trial.zeros(66_000, 66_000)
    values, cu = torch.arange(66_000.0)[:, None] % 15, offsets([1] * 66_000)
    require(trial.attend(q, k, v + values[..., None], cu, cu), values, 0)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        *CASES.values(),
        real_sizes_pass_the_gate,
        heads_whose_keys_outgrow_the_l2_cache_go_in_uneven_sections,
        more_sequences_than_a_grid_axis_holds,
    ],
)
@pytest.mark.parametrize("variant", SPACE.variants)
def test_on_a_gpu(gpu_functions, variant, case):
    for function, form in gpu_functions("mla_prefill", variant):
        case(Trial(function, "cuda", form))


@pytest.mark.gpu
def test_the_package_serves_misaligned_tensors_in_every_form(kernels):
    for form in FORMS:
        odd_addresses_and_strides_are_honoured(Trial(kernels.mla_prefill, "cuda", form))
