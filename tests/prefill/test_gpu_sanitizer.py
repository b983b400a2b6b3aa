"""A sample of each variant's configs under compute-sanitizer."""

from tests.covering import space_of
from tests.sanitizer import MARKS, require_clean

pytestmark = MARKS


def test_no_kernel_strays_or_races(gpu_kernels, tool):
    kernels = [kernel for name in space_of("mla_prefill").variants for kernel in gpu_kernels("mla_prefill", name)]
    require_clean(tool, "tests.sparse.small", [("mla_prefill", str(folder), form) for folder, form in kernels])
