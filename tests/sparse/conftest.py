"""`kernels` is an emitted package with no table, and `gpu_kernels` a sample of one variant's configs."""

import functools

import pytest

from autotune.runtime.launcher import describe_gpu
from tests.cache.cases import OPS as WRITERS
from tests.covering import covering, space_of
from tests.packages import untuned_package
from tests.sparse.sample import OPS


@pytest.fixture(scope="session")
def kernels(builder):
    return untuned_package(builder, [*OPS, *WRITERS])


@pytest.fixture(scope="session")
def gpu_kernels(builder):
    @functools.cache
    def built(op, name):
        """(folder, form) pairs. Only Hopper has every variant."""
        gpu = describe_gpu(0)
        builds = [(builder.build(space_of(op), c, form, gpu.arch), form) for c, form in covering(op, name, gpu)]
        return [(build.result().folder, form) for build, form in builds]

    return built
