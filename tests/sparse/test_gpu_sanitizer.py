"""A sample of each variant's configs under compute-sanitizer."""

import pytest

from tests.sanitizer import MARKS, require_clean
from tests.sparse.sample import OPS, VARIANTS

pytestmark = MARKS


@pytest.mark.parametrize("ops", [[op for op in OPS if op != "sparse_gqa"], ["sparse_gqa"]], ids=["mla", "sparse_gqa"])
def test_no_kernel_strays_or_races(gpu_kernels, tool, ops):
    kernels = [(op, *kernel) for op, name in VARIANTS if op in ops for kernel in gpu_kernels(op, name)]
    require_clean(tool, "tests.sparse.small", [(op, str(folder), form) for op, folder, form in kernels])
