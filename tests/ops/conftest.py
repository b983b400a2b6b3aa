"""`kernels` is an emitted package with no table, and `gpu_kernels` a sample of one variant's configs."""

import functools

import pytest
import torch

from autotune.measure.pinned import pinned
from autotune.runtime.launcher import describe_gpu
from tests.covering import covering, space_of
from tests.ops.examples import PUBLIC
from tests.packages import untuned_package


@pytest.fixture(scope="session")
def every_operation(builder):
    return untuned_package(builder, PUBLIC)


@pytest.fixture(scope="session")
def kernels(every_operation):
    return every_operation


@pytest.fixture(scope="session")
def gpu_kernels(builder):
    @functools.cache
    def built(op, name):
        """(folder, form) pairs. Only Hopper has every variant."""
        gpu = describe_gpu(0)
        builds = [(builder.build(space_of(op), c, form, gpu.arch), form) for c, form in covering(op, name, gpu)]
        return [(build.result().folder, form) for build, form in builds]

    return built


@pytest.fixture
def gpu_functions(gpu_kernels):
    def each(op, name):
        """(function, form) pairs, whose scratch is poisoned."""
        for folder, form in gpu_kernels(op, name) or pytest.skip("not for this card"):
            print(folder.joinpath("plan.py").read_text().splitlines()[0], form)  # shown on a failure
            yield pinned(op, folder, dirty_scratch=True), form

    return each


@pytest.fixture
def roomy():
    """For a test that takes many GiB of a GPU, which it then gives back."""
    yield
    torch.cuda.empty_cache()
