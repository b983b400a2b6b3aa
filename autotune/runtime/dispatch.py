"""Binds calls to kernels, and remembers the result for each layout."""

import copy
import functools
import itertools
import threading
import warnings
from collections.abc import Callable, Collection, Hashable
from pathlib import Path
from typing import Any, Self

import torch

from .arguments import checked_shape
from .invariance import BrokenConstraint, largest_piece, select_invariant, series_for
from .plans import ClusterTooLarge, Run, load_plan
from .promises import REPORTS, Reports
from .selection import GONE, Catalog, Gpu, UntunedWarning, rows_serving, select
from .signature import Shape, Signature

MAX_LAYOUTS = 4096
MOST_SMS, MOST_SHARED_BYTES = 256, 256 << 10  # above any card that a fallback may meet
ROOM_FOR_CLUSTER = "a stream with room for its cluster"

# Checked here, because as a requirement it would make pip replace a server's torch.
if torch.__version__ < "2.11.0.dev0":
    raise ImportError(f"these kernels need torch 2.11 or later, and this is {torch.__version__}. Use a newer torch.")


def preload(kernels: Path, device: torch.device | str | int) -> None:
    if torch.cuda.is_available() and torch.device(device).type == "cuda":
        from .launcher import load_kernels

        with torch.cuda.device(device):
            load_kernels(kernels, torch.cuda.current_device())


def _any_cards(arch: int) -> list[Gpu]:
    return [Gpu("any", arch, sms, MOST_SHARED_BYTES) for sms in range(1, MOST_SMS + 1)]


def _or_else(run: Run, fallback: Callable[[], Run]) -> Run:
    """A layout is bound once, but may be called on any stream."""

    def run_where_it_fits(*arguments: torch.Tensor | float | None) -> None:
        try:
            run(*arguments)
        except ClusterTooLarge:
            fallback()(*arguments)

    return run_where_it_fits


def _after(check: Callable[[], None], run: Run) -> Run:
    def check_and_run(*arguments: torch.Tensor | float | None) -> None:
        check()
        run(*arguments)

    return check_and_run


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
        self.is_quiet = False

    def quiet(self) -> Self:
        """For a step of the layer, whose planning step alone reports broken promises, and raises earlier ones."""
        twin = copy.copy(self)
        twin.is_quiet = True
        return twin

    def choose(self, call: Any, gpu: Gpu) -> Path:
        return self._select(call, gpu)

    def _select(self, call: Any, gpu: Gpu, too_large: Collection[Path] = ()) -> Path:
        def broken(kernel: str) -> str | None:
            return ROOM_FOR_CLUSTER if self.kernels / kernel in too_large else self._broken_on(gpu)(kernel, call)

        choice = select(self.catalog, self.signature, call, gpu, broken)
        if self._warns and choice.warning and choice.warning not in self._warned:
            self._warned.add(choice.warning)
            warnings.warn(choice.warning, UntunedWarning, stacklevel=7)
        return self.kernels / choice.kernel

    def choose_invariant(self, call: Any, gpu: Gpu) -> Path:
        return self.kernels / select_invariant(self.catalog, self.signature, call, gpu, self._broken_on(gpu))

    def invariant_piece(self, call: Any, gpu: Gpu) -> Any:
        """As much of a batch-invariant call as one launch takes."""
        series = series_for(self.catalog, self.signature, call, gpu, self._broken_on(gpu))
        return largest_piece(series, self.signature, call, self._broken_on(gpu)) if series else call

    def _broken_on(self, gpu: Gpu) -> BrokenConstraint:
        return lambda kernel, call: load_plan(self.kernels / kernel).broken_constraint(call, gpu)

    def open(self, folder: Path, index: int, vendor: Callable[..., None] | None) -> Any:
        from .launcher import Device, load_kernels  # a CPU call never needs the driver

        load_kernels(self.kernels, index)
        return Device(folder, index, vendor)

    def reports(self, index: int) -> Reports:
        from .launcher import pinned_reports

        return REPORTS.get(index) or REPORTS.setdefault(index, pinned_reports(index))

    def gpu(self, index: int) -> Gpu:
        from .launcher import describe_gpu

        return describe_gpu(index)

    def bind(
        self, call: Any, index: int, vendor: Callable[..., None] | None = None, batch_invariant: bool = False
    ) -> Run:
        gpu, reports = self.gpu(index), self.reports(index)
        words = {one.name: reports.unread if self.is_quiet else reports.address(one) for one in self.signature.promises}

        def bind_kernel(folder: Path, too_large: Collection[Path] = ()) -> Run:
            device = self.open(folder, index, vendor)
            device.reports = words
            run = load_plan(folder).bind(call, gpu, device)
            if not device.has_large_cluster or batch_invariant or not self.catalog.fallbacks:
                return run
            unfit = {*too_large, folder}
            return _or_else(run, functools.cache(lambda: bind_kernel(self._select(call, gpu, unfit), unfit)))

        chosen = self.choose_invariant(call, gpu) if batch_invariant else self.choose(call, gpu)
        with torch.cuda.device(index):
            run = bind_kernel(chosen) if self.is_quiet else _after(reports.raise_any, bind_kernel(chosen))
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
        shape = dict(shape)
        batch_invariant = shape.pop("batch_invariant", False)
        call = self.signature.dense_call(**checked_shape(self.signature, shape))
        if batch_invariant and any(self.catalog.invariant.values()):
            return self._invariant_scratch_bytes(call)
        uses: list[tuple[str, Gpu]] = []
        cards = {*self.catalog.tables, *self.catalog.own}
        for gpu in cards | {card._replace(name="one that borrows") for card in cards}:
            rows = rows_serving(self.catalog, self.signature, call, gpu)
            uses += [(found.row.kernel, gpu) for found in rows if found.row.kernel != GONE]
        for arch, kernels in self.catalog.fallbacks.items():
            uses += itertools.product(kernels, _any_cards(arch))
        plans = {kernel: load_plan(self.kernels / kernel) for kernel in dict(uses)}
        # A kernel may take only the smaller values of an open size, and so it counts if it takes the least.
        least = call._replace(**dict.fromkeys(self.signature.open_sizes, 1))
        most = call._replace(**self.signature.open_sizes)
        fitting = ((plans[kernel], gpu) for kernel, gpu in uses if not plans[kernel].broken_constraint(least, gpu))
        return max((plan.scratch_bytes(most, gpu) for plan, gpu in fitting), default=0)

    def _invariant_scratch_bytes(self, call: Any) -> int:
        """Every series counts, because a layout that is not dense may be served by a later one."""
        most = 0
        for arch, listed in self.catalog.invariant.items():
            for series, gpu in itertools.product(listed, _any_cards(arch)):
                broken = self._broken_on(gpu)
                piece = largest_piece(series, self.signature, call, broken)
                plans = (load_plan(self.kernels / row.kernel) for row in series if not broken(row.kernel, piece))
                most = max([most, *(plan.scratch_bytes(piece, gpu) for plan in plans)])
        return most
