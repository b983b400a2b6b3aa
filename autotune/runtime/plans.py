"""Loads a kernel's launch plan: the generated plan.py that lies beside its cubins."""

import functools
import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from .selection import Gpu

Run = Callable[..., None]  # takes the operation's tensors, then its scalars, and launches


class ClusterTooLarge(RuntimeError):
    """A Run raises it on a stream that has only a part of the GPU, as in a green context."""


class Plan(NamedTuple):
    broken_constraint: Callable[[Any, Gpu], str | None]
    scratch_bytes: Callable[[Any, Gpu], int]
    bind: Callable[[Any, Gpu, Any], Run]


@functools.cache
def load_plan(folder: Path) -> Plan:
    functions = runpy.run_path(str(folder / "plan.py"))
    return Plan(*(functions[name] for name in Plan._fields))
