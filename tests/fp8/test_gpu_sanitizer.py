"""A sample of each variant's configs under compute-sanitizer."""

from tests.covering import space_of
from tests.fp8.cases import OP
from tests.sanitizer import MARKS, require_clean

pytestmark = MARKS


def test_no_kernel_strays_or_races(gpu_kernels, tool):
    for name in space_of(OP).variants:
        require_clean(tool, "tests.sparse.small", [(OP, str(folder), form) for folder, form in gpu_kernels(OP, name)])
