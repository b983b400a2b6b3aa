import pytest

from autotune.codegen.builder import Builder


@pytest.fixture(scope="module")
def builder():
    with Builder() as builder:
        yield builder
