"""What only tuning needs to know about each operation. An operation is a folder here, found by its name."""

import functools
import importlib
import pkgutil
from collections.abc import Sequence

from ..errors import UserError, choices
from .definition import Operation, Scope, Use

__all__ = ["Operation", "Scope", "Use", "operation", "operation_names", "operations"]


@functools.cache
def operation_names() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(__path__) if module.ispkg)


def operation(name: str) -> Operation:
    if name not in operation_names():
        raise UserError(f"unknown operation {name!r}. {choices(name, operation_names())}")
    found: Operation = importlib.import_module(f"{__name__}.{name}").OPERATION
    return found


def operations(names: Sequence[str] | None) -> list[Operation]:
    """The named ones and those that they call, or all."""
    named = list(names or operation_names())
    called = [name for own in named for name in operation(own).signature.calls]
    return [operation(name) for name in dict.fromkeys([*named, *called])]
