"""Every hard case on the CPU reference, on the Triton kernels in the interpreter, and on each variant on a GPU."""

from functools import partial

import pytest
import torch

from autotune.measure import gate
from tests.ops.far import LARGE
from tests.ops.sparse.sample import SPACES
from tests.ops.sparse_gqa import cases
from tests.ops.sparse_gqa.cases import CASES, LONG, PROBLEM, Trial
from tests.ops.sparse_gqa.interpreted import run_attention

SPACE = SPACES["sparse_gqa"]
FORMS = SPACE.op.forms
MISALIGNED = partial(cases.transposed_tensors_and_odd_offsets_are_honoured, shift=1)


@pytest.mark.parametrize(("turn", "name"), list(enumerate(CASES)))
def test_the_reference(kernels, turn, name):
    """Each case gets both kinds of cache, and the cases take turns at dtypes and head sizes."""
    case = partial(CASES[name], tokens=9) if "gate" in name else CASES[name]
    start = 4 * (2 if name in LONG else turn % 3)
    for form in (FORMS[start + turn % 2], FORMS[start + 3 - turn % 2]):
        case(Trial(kernels.sparse_gqa, "cpu", form))


@pytest.mark.parametrize(("turn", "name"), list(enumerate([*CASES, "misaligned"])))
def test_in_the_interpreter(process, tmp_path, turn, name):
    """In fp16, as its bf16 product is wrong. It is slow, so most cases have narrow heads."""
    case = partial(CASES[name], tokens=3) if name in LONG else CASES.get(name, MISALIGNED)
    head_dim = {0: 256, 1: 128}.get(turn % 12, 64)
    for kv_dtype in [("fp16", "int8")[turn % 2]] if "-" in name else ("fp16", "int8"):
        process.call(120, run_attention, case, {"head_dim": head_dim, "dtype": "fp16", "kv_dtype": kv_dtype}, tmp_path)


def on_each_kernel(gpu_functions, variant, case):
    """A CUDA variant may decline a call, as dispatch then goes to a fallback."""
    taken = 0
    for function, form in gpu_functions("sparse_gqa", variant):
        try:
            case(Trial(function, "cuda", form))
            taken += 1
        except gate.Wrong as wrong:
            if SPACE.variants[variant].backend == "triton" or "breaks its constraint" not in str(wrong):
                raise
    if not taken:
        pytest.skip("it takes no such call on this card")


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("variant", SPACE.variants)
def test_on_a_gpu(gpu_functions, variant, name):
    on_each_kernel(gpu_functions, variant, CASES[name])


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "q_len", "k"), [(1, 1, 2051), (9, 8, 2051), (1, 700, 2051), (66_000, 1, 2)])
@pytest.mark.parametrize("variant", SPACE.variants)
def test_real_lists_and_more_sequences_than_a_grid_axis_holds(gpu_functions, variant, batch, q_len, k):
    heads = {"heads": 24, "kv_heads": 2} if k > 2 else {"heads": 1, "kv_heads": 1}
    sizes = heads | {"batch": batch, "q_len": q_len, "k": k}
    on_each_kernel(
        gpu_functions, variant, lambda trial: gate.verify(PROBLEM, trial.function, sizes | trial.form, "cuda")
    )


def the_far_end_of_a_cache_is_reached(trial):
    """Over 2^32 elements lie before the last slot. K and V are the same memory, and only the listed slots are set."""
    capacity, dtype = 2**32 // trial.width + 9, cases.DTYPES[trial.form["dtype"]]
    cache = torch.empty(1, 1, capacity, trial.width, dtype=cases.DTYPES[trial.form["kv_dtype"]], device="cuda")
    cache[0, 0, :9], cache[0, 0, -9:] = 5, 2
    q, ones = torch.ones(1, 2, 3, trial.width, dtype=dtype, device="cuda"), torch.ones(1, trial.width, device="cuda")
    indices = torch.tensor([[[capacity - 1, capacity - 2], [capacity - 1, capacity]]], dtype=torch.int32, device="cuda")
    scales = {"k_scale": ones, "v_scale": ones} if trial.is_int8 else {}

    found = trial.function(
        q, cache, cache, indices, softmax_scale=1.0, seq_lens=indices.new_tensor([capacity]), **scales
    )

    cases.require([result.cpu() for result in found], 2, 2 * trial.width)


@pytest.mark.gpu
@LARGE
@pytest.mark.parametrize("variant", SPACE.variants)
def test_positions_beyond_32_bits_of_elements(gpu_functions, variant, roomy):
    on_each_kernel(gpu_functions, variant, the_far_end_of_a_cache_is_reached)


@pytest.mark.gpu
def test_the_package_serves_misaligned_tensors_in_every_form(kernels):
    for form in FORMS:
        MISALIGNED(Trial(kernels.sparse_gqa, "cuda", form))
