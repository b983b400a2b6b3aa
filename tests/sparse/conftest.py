"""`kernels` is an emitted package with no table, and `gpu_kernels` a sample of one variant's configs."""

import functools

import pytest

from autotune.emit.cached import cached_package, import_package
from autotune.emit.package import visible_archs
from autotune.ops import operation
from autotune.runtime.launcher import describe_gpu
from autotune.spaces.space import load_space
from autotune.tables.catalog import Listing
from tests.cache.cases import OPS as WRITERS
from tests.sparse.sample import OPS, SPACES, covering


@pytest.fixture(scope="session")
def kernels(builder):
    listings = [Listing(load_space(operation(op)), {}, visible_archs()) for op in (*OPS, *WRITERS)]
    return import_package(cached_package(listings, builder, pytest.fail))


@pytest.fixture(scope="session")
def gpu_kernels(builder):
    @functools.cache
    def built(op, name):
        """(folder, form) pairs. Only Hopper has every variant."""
        gpu = describe_gpu(0)
        builds = [(builder.build(SPACES[op], c, form, gpu.arch), form) for c, form in covering(op, name, gpu)]
        return [(build.result().folder, form) for build, form in builds]

    return built
