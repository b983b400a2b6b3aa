"""Calls one kernel through the package's own function, so that what is measured is what is served."""

import importlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from .. import runtime
from ..ops import operation
from ..ops.problem import Function
from ..runtime.dispatch import Dispatcher
from ..runtime.launcher import Device
from ..runtime.plans import load_plan
from ..runtime.selection import Catalog, Gpu
from .gate import Wrong, poison


class DirtyDevice(Device):
    def scratch(self, shape: Sequence[int], dtype: str) -> Tensor:
        return poison(super().scratch(shape, dtype))


class Pinned(Dispatcher):
    def __init__(self, op: str, folder: Path, device: type[Device] = Device) -> None:
        super().__init__(operation(op).signature, Catalog({}, {}), folder)
        self._device = device

    def choose(self, call: Any, gpu: Gpu) -> Path:
        if broken := load_plan(self.kernels).broken_constraint(call, gpu):
            raise Wrong(f"the call breaks its constraint {broken}")
        return self.kernels

    def open(self, folder: Path, index: int, vendor: Callable[..., None] | None) -> Device:
        return self._device(folder, index, vendor)


def pinned(op: str, folder: Path, *, dirty_scratch: bool = False) -> Function:
    launcher = importlib.import_module(f"{runtime.__name__}.{op}.function").launcher
    function: Function = launcher(Pinned(op, folder, DirtyDevice if dirty_scratch else Device))
    return function
