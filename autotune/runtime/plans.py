"""Loads a kernel's launch plan: the generated plan.py that lies beside its cubins."""

import functools
import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from .selection import Gpu
from .symbols import least, most
from .views import BUFFER_ALIGNMENT


class Unfit(RuntimeError):
    """A kernel cannot serve after all, and has launched nothing. `needs` says what it lacks, as a constraint would."""

    def __init__(self, message: str, needs: str) -> None:
        super().__init__(message)
        self.needs = needs


class Plan(NamedTuple):
    broken_constraint: Callable[[Any, Gpu], str | None]
    scratch_bytes: Callable[[Any, Gpu], int]
    bind: Callable[[Any, Gpu, Any], Callable[..., None]]  # what it gives takes the tensors, then the scalars
    scratch_parts: int

    def allocation(self, call: Any, gpu: Gpu) -> int:
        """A bound on its scratch together with the gaps between the parts."""
        size = self.scratch_bytes(call, gpu)
        return size and size + (self.scratch_parts - 1) * BUFFER_ALIGNMENT


@functools.cache
def load_plan(folder: Path) -> Plan:
    """Its arithmetic takes Symbols too."""
    path = folder / "plan.py"
    names = runpy.run_path(str(path), {"min": least, "max": most, "float": lambda scalar: scalar})
    names["scratch_parts"] = path.read_text().count("device.scratch(")
    return Plan(*(names[name] for name in Plan._fields))
