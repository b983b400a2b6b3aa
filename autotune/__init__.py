"""tilefit: tunes GPU kernels for MLA layers and emits the winners as a Python package."""

from os import PathLike
from types import ModuleType
from typing import TypeVar

__version__ = "0.1.0"
__all__ = ["__version__", "load", "patch_transformers"]

Model = TypeVar("Model")


def load(results: str | PathLike[str] | None = None) -> ModuleType:
    """The package that `tilefit emit` would write from `results`, built in the cache folder on first use.

    The rows of `results`, by default ./results, lie over the shipped tables.
    """
    from .emit.cached import load_package  # so that importing autotune stays cheap

    return load_package(results)


def patch_transformers(model: Model, kernels: ModuleType | None = None) -> Model:
    """Switches a loaded DeepSeek-V2, V3 or V3.2, GLM-4.7-Flash or GLM-5 model to MLALayer and its cache, in place.

    `kernels` is an emitted package, by default `load()`. A model that is refused stays as it was.
    """
    from .patching.model import patch  # which imports torch and transformers

    patch(model, kernels, load)
    return model
