"""Packages that live in the cache folder: what `autotune.load` returns and `tilefit bench` times."""

import importlib.util
import sys
import warnings
from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path
from types import ModuleType

from ..codegen.builder import Builder
from ..ops import operations
from ..paths import cache_folder
from ..spaces.space import load_space
from ..tables.catalog import Listing, package_listings
from ..tables.overlay import Overlay
from .folder import write_package
from .package import DEFAULT_NAME, package_files, visible_archs


def cached_package(listings: Sequence[Listing], builder: Builder, say: Callable[[str], None]) -> Path:
    """The package's folder. Its name holds a hash of its contents, so several can be imported at once."""
    files, version = package_files(listings, builder, say)
    name = f"{DEFAULT_NAME}_{version.partition('+')[2]}"
    out = cache_folder() / "packages" / name
    write_package(out, name, files, version)
    return out / name


def import_package(folder: Path) -> ModuleType:
    if folder.name not in sys.modules:
        spec = importlib.util.spec_from_file_location(folder.name, folder / "__init__.py")
        assert spec and spec.loader
        sys.modules[folder.name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[folder.name]
            raise
    return sys.modules[folder.name]


def load_package(folder: str | PathLike[str] | None) -> ModuleType:
    overlay = Overlay.to_read(folder)
    if folder is not None and not overlay.own.cards():
        warnings.warn(f"{folder} holds no table, so only the shipped ones serve.", stacklevel=3)
    parts = [(load_space(op), overlay.layers(op)) for op in operations(None)]
    with Builder() as builder:
        return import_package(cached_package(package_listings(parts, visible_archs(), builder), builder, warnings.warn))
