"""`kernels` is an emitted package with no table."""

import pytest

from tests.packages import untuned_package
from tests.sparse.conftest import gpu_kernels as gpu_kernels


@pytest.fixture(scope="session")
def kernels(builder):
    return untuned_package(builder, ["fp8_block_gemm", "quantize_fp8"])
