"""`kernels` is an emitted package with no table, and `gpu_kernels` a sample of one variant's configs."""

import pytest

from autotune.emit.cached import cached_package, import_package
from autotune.emit.package import visible_archs
from autotune.ops import operations
from autotune.spaces.space import load_space
from autotune.tables.catalog import Listing
from tests.sparse.conftest import gpu_kernels as gpu_kernels


@pytest.fixture(scope="session")
def kernels(builder):
    listings = [Listing(load_space(op), {}, visible_archs()) for op in operations(["sparse_gqa", "append_kv_int8"])]
    return import_package(cached_package(listings, builder, pytest.fail))
