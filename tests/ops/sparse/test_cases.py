"""Every hard case on the CPU reference, on the Triton kernels in the interpreter, and on each variant on a GPU."""

import pytest

from autotune.measure import gate
from autotune.ops.problem import problem
from tests.covering import covering
from tests.ops.sparse.cases import CASES, UNALIGNED_CASES
from tests.ops.sparse.interpreted import run_case
from tests.ops.sparse.sample import SPACES, VARIANTS
from tests.samples import A100

ON_VARIANTS = [(op, name, case) for op, name in VARIANTS for own, case in CASES if own == op]


def interpreted_as(case):
    return "unaligned" if case in UNALIGNED_CASES else "portable"


@pytest.mark.parametrize(("op", "case"), CASES)
def test_the_reference(kernels, op, case):
    for form in SPACES[op].op.forms:
        case(getattr(kernels, op), "cpu", form)


@pytest.mark.parametrize(("op", "name", "case"), [one for one in ON_VARIANTS if one[1] == interpreted_as(one[2])])
def test_in_the_interpreter(process, tmp_path, op, name, case):
    for candidate, form in covering(op, name, A100):
        if candidate in SPACES[op].fallbacks:
            process.call(120, run_case, op, case, candidate, form, tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize(("op", "name", "case"), ON_VARIANTS)
def test_on_a_gpu(gpu_functions, op, name, case):
    for function, form in gpu_functions(op, name):
        case(function, "cuda", form)


MANY_ROWS = {
    "indexer_logits": {"heads": 1, "tokens": 140_000, "kv_len": 20},
    "topk_indices": {"tokens": 70_000, "kv_len": 20, "k": 3},
    "sparse_mla": {"heads": 1, "tokens": 70_000, "k": 3},
    "sparse_gqa": {"heads": 1, "kv_heads": 1, "batch": 1, "q_len": 70_000, "k": 3},
}


@pytest.mark.gpu
@pytest.mark.parametrize(("op", "name"), [variant for variant in VARIANTS if variant[0] in MANY_ROWS])
def test_more_rows_than_a_grids_third_axis_holds_are_computed_or_declined(gpu_functions, op, name):
    taken = 0
    for function, form in gpu_functions(op, name):
        try:
            gate.verify(problem(op), function, MANY_ROWS[op] | form, "cuda")
            taken += 1
        except gate.Wrong as wrong:
            assert "breaks its constraint" in str(wrong)
    assert taken
