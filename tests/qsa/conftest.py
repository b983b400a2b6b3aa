"""`kernels` is an emitted package with no table."""

import pytest

from autotune.emit.cached import cached_package, import_package
from autotune.emit.package import visible_archs
from autotune.ops import operations
from autotune.spaces.space import load_space
from autotune.tables.catalog import Listing


@pytest.fixture(scope="session")
def kernels(builder):
    listings = [Listing(load_space(op), {}, visible_archs()) for op in operations(["qsa_compress", "qsa_select"])]
    return import_package(cached_package(listings, builder, pytest.fail))
