"""Every hard case on the CPU reference, on the Triton kernels in the interpreter, and on each variant on a GPU."""

import pytest

from autotune.measure.pinned import pinned
from tests.covering import covering
from tests.samples import A100
from tests.sparse.cases import CASES
from tests.sparse.interpreted import run_case
from tests.sparse.sample import SPACES, VARIANTS

ON_VARIANTS = [(op, name, case) for op, name in VARIANTS for own, case in CASES if own == op]


@pytest.mark.parametrize(("op", "case"), CASES)
def test_the_reference(kernels, op, case):
    for form in SPACES[op].op.forms:
        case(getattr(kernels, op), "cpu", form)


@pytest.mark.parametrize(("op", "name", "case"), [one for one in ON_VARIANTS if one[1] == "portable"])
def test_in_the_interpreter(process, tmp_path, op, name, case):
    for candidate, form in covering(op, name, A100):
        if candidate in SPACES[op].fallbacks:
            process.call(120, run_case, op, case, candidate, form, tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize(("op", "name", "case"), ON_VARIANTS)
def test_on_a_gpu(gpu_kernels, op, name, case):
    for folder, form in gpu_kernels(op, name) or pytest.skip("not for this card"):
        print(folder.joinpath("plan.py").read_text().splitlines()[0], form)  # shown on a failure
        case(pinned(op, folder, dirty_scratch=True), "cuda", form)
