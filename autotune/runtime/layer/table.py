"""What was measured on the whole layer: which kernels a decode step runs, and up to where the absorbed form pays."""

import importlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ..dispatch import Dispatcher
from ..plans import load_plan
from ..selection import Gpu
from .promises import PROMISES
from .rows import LayerCatalog, LayerRows, rows_on
from .signature import SIGNATURE, operation_of

Key = tuple[int | str, ...]  # the values of SIGNATURE.keys
Chosen = Mapping[str, Callable[..., Any]]  # by step


def step_function(dispatcher: Dispatcher) -> Callable[..., Any]:
    """An operation as the layer calls it."""
    name, promises = dispatcher.signature.name, dispatcher.signature.promises
    launcher = importlib.import_module(f"..{name}.function", __package__).launcher
    function: Callable[..., Any] = launcher(dispatcher if promises == PROMISES else dispatcher.quiet())
    return function


class _Preferring(Dispatcher):
    """Takes one kernel wherever it fits."""

    def __init__(self, usual: Dispatcher, kernel: str) -> None:
        super().__init__(usual.signature, usual.catalog, usual.kernels)
        self._folder = usual.kernels / kernel

    def choose(self, call: Any, gpu: Gpu) -> Path:
        return super().choose(call, gpu) if load_plan(self._folder).broken_constraint(call, gpu) else self._folder


class LayerTable:
    def __init__(self, catalog: LayerCatalog, dispatchers: Mapping[str, Dispatcher]) -> None:
        self.catalog, self.dispatchers = catalog, dispatchers
        self._rows: dict[tuple[Key, int], LayerRows] = {}
        self._functions: dict[str, Callable[..., Any]] = {}  # by kernel

    def rows(self, key: Key, index: int) -> LayerRows:
        """For the GPU of that index."""
        if (key, index) not in self._rows:
            gpu = self.dispatchers["mla_decode"].gpu(index)
            self._rows[key, index] = rows_on(self.catalog, dict(zip(SIGNATURE.keys, key, strict=True)), gpu)
        return self._rows[key, index]

    def chosen(self, rows: LayerRows, q_len: int, batch: int, kv_len: int) -> Chosen:
        row = rows.decode_row(q_len, batch, kv_len)
        kernels = row.kernels.items() if row else ()
        return {step: self._functions.get(kernel) or self._open(rows, step, kernel) for step, kernel in kernels}

    def _open(self, rows: LayerRows, step: str, kernel: str) -> Callable[..., Any]:
        op = operation_of(step, rows.key["weights"])
        return self._functions.setdefault(kernel, step_function(_Preferring(self.dispatchers[op], kernel)))
