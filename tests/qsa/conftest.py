"""`kernels` is an emitted package with no table."""

import pytest

from tests.packages import untuned_package


@pytest.fixture(scope="session")
def kernels(builder):
    return untuned_package(builder, ["qsa_compress", "qsa_select"])
