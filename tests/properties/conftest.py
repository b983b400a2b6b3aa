"""`kernels` is the package of the shipped tables on a GPU. On the CPU no table matters, so it has none."""

import pytest
import torch

import autotune
from autotune.paths import SHIPPED_RESULTS
from autotune.runtime.layer import OPERATIONS, SPARSE_OPERATIONS
from tests.packages import untuned_package
from tests.properties.drawing import DEVICE, Draw


@pytest.fixture(scope="session")
def kernels(builder):
    if DEVICE == "cuda":
        return autotune.load(SHIPPED_RESULTS)
    return untuned_package(builder, (*OPERATIONS, *SPARSE_OPERATIONS, "sparse_gqa"))


@pytest.fixture(params=range(60 if DEVICE == "cuda" else 12), ids="seed {}".format)
def draw(request, kernels):
    yield Draw(request.param)
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    kernels.check_promises()
