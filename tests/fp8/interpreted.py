"""Cases on the Triton kernels in the interpreter, which needs a process that has not imported Triton yet."""

from tests.fp8.cases import Trial
from tests.kernels.interpreter import Interpreted


def run_case(case, candidate, form, folder):
    case(Trial(Interpreted(folder, candidate).fp8_block_gemm, "cpu", form))
