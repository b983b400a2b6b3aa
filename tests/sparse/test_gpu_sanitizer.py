"""A sample of each variant's configs under compute-sanitizer."""

from tests.sanitizer import MARKS, require_clean
from tests.sparse.sample import VARIANTS

pytestmark = MARKS


def test_no_kernel_strays_or_races(gpu_kernels, tool):
    kernels = [(op, *kernel) for op, name in VARIANTS for kernel in gpu_kernels(op, name)]
    require_clean(tool, "tests.sparse.small", [(op, str(folder), form) for op, folder, form in kernels])
