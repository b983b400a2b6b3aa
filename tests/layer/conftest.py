"""`kernels` is an emitted package with no table."""

import pytest
import torch

from autotune.runtime.layer import FUSED, OPERATIONS, SPARSE_FUSED, SPARSE_OPERATIONS
from tests.packages import untuned_package


@pytest.fixture(scope="session")
def kernels(builder):
    return untuned_package(builder, (*OPERATIONS, *SPARSE_OPERATIONS, *FUSED, *SPARSE_FUSED))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
