"""What only tuning needs to know about each operation. One that has nothing to tune needs no folder here."""

import functools
import importlib
import pkgutil
from collections.abc import Iterable, Sequence

from ..errors import UserError, choices
from ..runtime import ops as declarations
from .definition import Operation, OwnFile, Scope, Use
from .own import own_operation

__all__ = ["OWN", "Operation", "Scope", "Use", "adopt", "operation", "operation_names", "operations"]

OWN: dict[str, Operation] = {}  # the user's, by name


def adopt(files: Iterable[OwnFile]) -> None:
    """Makes theirs, and no others, the user's operations in this process."""
    OWN.clear()
    for file in files:
        op = own_operation(file)
        if op.name in _built_in_names() or OWN.setdefault(op.name, op) is not op:
            raise UserError(f"{file.path}: there is an operation named {op.name} already. Rename it.")


def operation_names() -> list[str]:
    return [*_built_in_names(), *OWN]


@functools.cache
def _built_in_names() -> list[str]:
    declared = (module.name for module in pkgutil.iter_modules(declarations.__path__) if module.name[0] != "_")
    return sorted({*declared, *_folders()})


@functools.cache
def _folders() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__) if module.ispkg]


def operation(name: str) -> Operation:
    if name not in operation_names():
        fix = "For one of your own, pass the --space that has its `declaration`."
        raise UserError(f"unknown operation {name!r}. {choices(name, operation_names())} {fix}")
    return OWN.get(name) or _built_in(name)


@functools.cache
def _built_in(name: str) -> Operation:
    tuned = getattr(importlib.import_module(f"{__name__}.{name}"), "OPERATION", None) if name in _folders() else None
    return tuned or Operation(importlib.import_module(f"{declarations.__name__}.{name}").OP)


def operations(names: Sequence[str] | None) -> list[Operation]:
    """The named ones and those that they call or bring, or all."""
    found = list(dict.fromkeys(names or operation_names()))
    for own in found:
        signature = operation(own).signature
        found += [name for name in (*signature.calls, *signature.brings) if name not in found]
    return [*map(operation, found)]
