"""Binds calls to kernels, and remembers the result for each layout."""

import itertools
import threading
import warnings
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import torch

from .arguments import checked_shape
from .plans import Run, load_plan
from .selection import Catalog, Gpu, UntunedWarning, round_up, rows_for, select
from .signature import Shape, Signature

MAX_LAYOUTS = 4096
MOST_SMS, MOST_SHARED_BYTES = 256, 256 << 10  # above any card that a fallback may meet


class Memo(threading.local):
    """A bound plan owns argument buffers, so each thread has its own."""

    def __init__(self) -> None:
        self.runs: dict[Hashable, Run] = {}

    def remember(self, layout: Hashable, run: Run) -> Run:
        if len(self.runs) >= MAX_LAYOUTS:
            self.runs.clear()
        self.runs[layout] = run
        return run


class Dispatcher:
    """One operation's kernels. A kernel's name is its folder under `kernels`."""

    def __init__(self, signature: Signature, catalog: Catalog, kernels: Path, *, warns: bool = True) -> None:
        self.signature, self.catalog, self.kernels, self._warns = signature, catalog, kernels, warns
        self._warned: set[str] = set()

    def choose(self, call: Any, gpu: Gpu) -> Path:
        def broken_constraint(kernel: str) -> str | None:
            return load_plan(self.kernels / kernel).broken_constraint(call, gpu)

        choice = select(self.catalog, self.signature, call, gpu, broken_constraint)
        if self._warns and choice.warning and choice.warning not in self._warned:
            self._warned.add(choice.warning)
            warnings.warn(choice.warning, UntunedWarning, stacklevel=6)
        return self.kernels / choice.kernel

    def open(self, folder: Path, index: int, vendor: Callable[..., None] | None) -> Any:
        from .launcher import Device  # a CPU call never needs the driver

        return Device(folder, index, vendor)

    def bind(self, call: Any, index: int, vendor: Callable[..., None] | None = None) -> Run:
        from .launcher import describe_gpu

        gpu = describe_gpu(index)
        folder = self.choose(call, gpu)
        with torch.cuda.device(index):
            run = load_plan(folder).bind(call, gpu, self.open(folder, index, vendor))
        if torch.cuda.device_count() == 1:
            return run

        def run_on_its_device(*arguments: torch.Tensor | float | None) -> None:
            if torch._C._cuda_getDevice() == index:
                return run(*arguments)
            with torch.cuda.device(index):
                return run(*arguments)

        return run_on_its_device

    def scratch_bytes(self, shape: Shape) -> int:
        """The most that any kernel which could serve this shape takes, on any card of the package."""
        call = self.signature.dense_call(**checked_shape(self.signature, shape))
        key = {name: getattr(call, name) for name in self.signature.keys}
        sizes = {name: getattr(call, name) for name in self.signature.axes}
        uses: list[tuple[str, Gpu]] = []
        for gpu, groups in self.catalog.tables.items():
            if group := rows_for(groups, self.signature, key):
                uses.append((round_up(group.rows, sizes, self.signature.axes).kernel, gpu))
        for arch, kernels in self.catalog.fallbacks.items():
            cards = [Gpu("any", arch, sms, MOST_SHARED_BYTES) for sms in range(1, MOST_SMS + 1)]
            uses += itertools.product(kernels, cards)
        plans = {kernel: load_plan(self.kernels / kernel) for kernel in dict(uses)}
        # A kernel may take only the smaller values of an open size, and so it counts if it takes the least.
        least = call._replace(**dict.fromkeys(self.signature.open_sizes, 1))
        most = call._replace(**self.signature.open_sizes)
        fitting = ((plans[kernel], gpu) for kernel, gpu in uses if not plans[kernel].broken_constraint(least, gpu))
        return max((plan.scratch_bytes(most, gpu) for plan, gpu in fitting), default=0)
