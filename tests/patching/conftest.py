"""`kernels` is the layer tests' package, and `pair` a patched model and a stock one that no test changes."""

import pytest
import torch

from tests.layer.conftest import kernels, seeded  # noqa: F401


@pytest.fixture(scope="module")
def pair(kernels):  # noqa: F811
    from tests.patching.models import pair_of  # which skips without transformers

    torch.manual_seed(0)
    return pair_of(kernels)
