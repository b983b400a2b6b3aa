"""Calls one kernel through the package's own function, so that what is measured is what is served."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ..codegen.functions import function_of
from ..ops import operation
from ..ops.problem import Function
from ..runtime.dispatch import NO_WISHES, Dispatcher, Wishes
from ..runtime.launcher import Card
from ..runtime.plans import load_plan
from ..runtime.replay import open_card
from ..runtime.selection import Catalog, Gpu
from .gate import Wrong, poison


class DirtyCard(Card):
    def scratch(self, size: int) -> torch.Tensor:
        return poison(super().scratch(size))


@functools.cache
def _dirty_card(device: torch.device) -> Card | None:
    return DirtyCard(device.index) if device.type == "cuda" else None


class Pinned(Dispatcher):
    def __init__(self, op: str, folder: Path) -> None:
        super().__init__(operation(op).signature, Catalog({}, {}), folder)

    def choose(self, call: Any, gpu: Gpu, wishes: Wishes = NO_WISHES, unfit: Mapping[Path, str] = {}) -> Path:
        if broken := unfit.get(self.kernels) or load_plan(self.kernels).broken_constraint(call, gpu):
            raise Wrong(f"the call breaks its constraint {broken}")
        return self.kernels


def pinned(op: str, folder: Path, *, dirty_scratch: bool = False) -> Function:
    return function_of(op, {op: Pinned(op, folder)}, _dirty_card if dirty_scratch else open_card)
