"""tilefit: tunes GPU kernels for MLA layers and emits the winners as a Python package."""

from os import PathLike
from types import ModuleType

__version__ = "0.1.0"
__all__ = ["__version__", "load"]


def load(results: str | PathLike[str] | None = None) -> ModuleType:
    """The package that `tilefit emit` would write from `results`, built in the cache folder on first use.

    `results` defaults to ./results, or to the shipped tables where that folder does not exist.
    """
    from .emit.cached import load_package  # so that importing autotune stays cheap

    return load_package(results)
