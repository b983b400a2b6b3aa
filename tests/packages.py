"""Emitted packages for tests."""

from unittest import mock

import pytest

import autotune
from autotune.emit.cached import cached_package, import_package
from autotune.emit.package import visible_archs
from autotune.ops import operations
from autotune.spaces.space import load_space
from autotune.tables import store
from autotune.tables.catalog import Listing


def untuned_package(builder, names):
    """A package of these operations and those that they call, with no table."""
    listings = [Listing(load_space(op), {}, visible_archs()) for op in operations(names)]
    return import_package(cached_package(listings, builder, pytest.fail))


def load_alone(results):
    """`autotune.load`, with no shipped table beneath those of `results`."""
    with mock.patch.object(store, "SHIPPED_RESULTS", results / "nothing"):
        return autotune.load(results)
