"""What only tuning needs to know about each operation. One that has nothing to tune needs no folder here."""

import functools
import importlib
import pkgutil
from collections.abc import Sequence

from ..errors import UserError, choices
from ..runtime import ops as declarations
from .definition import Operation, Scope, Use

__all__ = ["Operation", "Scope", "Use", "operation", "operation_names", "operations"]


@functools.cache
def operation_names() -> list[str]:
    declared = (module.name for module in pkgutil.iter_modules(declarations.__path__) if module.name[0] != "_")
    return sorted({*declared, *_folders()})


@functools.cache
def _folders() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__) if module.ispkg]


@functools.cache
def operation(name: str) -> Operation:
    if name not in operation_names():
        raise UserError(f"unknown operation {name!r}. {choices(name, operation_names())}")
    tuned = getattr(importlib.import_module(f"{__name__}.{name}"), "OPERATION", None) if name in _folders() else None
    return tuned or Operation(importlib.import_module(f"{declarations.__name__}.{name}").OP)


def operations(names: Sequence[str] | None) -> list[Operation]:
    """The named ones and those that they call, or all."""
    named = list(names or operation_names())
    called = [name for own in named for name in operation(own).signature.calls]
    return [operation(name) for name in dict.fromkeys([*named, *called])]
