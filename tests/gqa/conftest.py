"""`kernels` is an emitted package with no table, and `gpu_kernels` a sample of one variant's configs."""

import pytest

from tests.packages import untuned_package
from tests.sparse.conftest import gpu_kernels as gpu_kernels


@pytest.fixture(scope="session")
def kernels(builder):
    return untuned_package(builder, ["sparse_gqa", "append_kv_int8"])
