"""One operation's place in a program. It traces a kernel's plan into launches, once for a range of sizes.

Each site has its own traces, so that a program needs none for every mix of its operations' kernels.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from .binder import MAX_REMEMBERED, Binder
from .dispatch import Dispatcher, Wishes
from .plans import Unfit, load_plan
from .symbols import Bound, Number, Symbol, Trace
from .views import ITEMSIZES, padded

if TYPE_CHECKING:
    from .launcher import Card


class Pointer(NamedTuple):
    """A tensor, as a plan sees it."""

    address: Number
    itemsize: int

    def data_ptr(self) -> Number:
        return self.address


class Site(NamedTuple):
    dispatcher: Dispatcher
    card: "Card"
    call: Any  # with None for each field that differs from call to call
    absent: frozenset[str]  # tensors
    words: tuple[int, ...]  # where to report each promise
    wishes: Wishes

    def binder(self, unfit: Mapping[Path, str] = {}) -> Callable[..., Bound]:
        """From the fields that differ to `run(bound, stream, scratch, *addresses, *scalars)`, and scratch's size."""
        return functools.partial(Binder(self.dispatcher.op.name).bind, functools.partial(self._write, unfit))

    def _write(self, unfit: Mapping[Path, str], trace: Trace, numbers: list[Number]) -> list[Number]:
        op, fields = self.dispatcher.op, iter(numbers)
        call = self.call._make(next(fields) if value is None else value for value in self.call)
        stream, scratch = trace.parameter(), trace.parameter()
        tensors = [
            None if name in self.absent else Pointer(trace.parameter(), ITEMSIZES[getattr(call, dtype, dtype)])
            for name, dtype in op.tensors.items()
        ]
        scalars, unfit = [trace.parameter(0.0) for _ in op.scalars], dict(unfit)
        with self.card.current(self.dispatcher.kernels):
            while True:
                folder = self.dispatcher.choose(call, self.card.gpu, self.wishes, unfit)
                device = Device(self, call, folder, trace, stream, scratch)
                try:
                    run = load_plan(folder).bind(call, self.card.gpu, device)
                    break
                except Unfit as reason:
                    unfit[folder] = reason.needs
            run(*tensors, *scalars)
        has_fallback = self.dispatcher.catalog.fallbacks.get(self.card.gpu.arch)
        if device.may_not_fit and has_fallback and not self.wishes.batch_invariant:
            trace.wrapper = functools.partial(self._or_else, folder, unfit)
            return [device.scratch_bytes, tuple(numbers)]
        return [device.scratch_bytes]

    def _or_else(self, folder: Path, unfit: Mapping[Path, str], run: Callable[..., None]) -> Callable[..., None]:
        """A call is bound once, but may run on any stream."""
        fallback = functools.cache(lambda needs: self.binder({**unfit, folder: needs}))

        def run_where_it_fits(bound: Bound, stream: int, scratch: int, *arguments: float) -> None:
            try:
                run(bound, stream, scratch, *arguments)
            except Unfit as reason:
                other = fallback(reason.needs)(*bound[2])
                own = self.card.scratch(other[1])
                other[0](other, stream, own.data_ptr(), *arguments)

        return run_where_it_fits


class Device:
    """What a launch plan asks of the GPU. Each answer is written into the trace."""

    def __init__(self, site: Site, call: Any, folder: Path, trace: Trace, stream: Symbol, scratch: Symbol) -> None:
        self._op, self._card, self._call, self._folder = site.dispatcher.op, site.card, call, folder
        self._trace, self._stream, self._scratch = trace, stream, scratch
        self.reports = dict(zip(self._op.reports, site.words, strict=True))
        self.scratch_bytes: Number = 0
        self.may_not_fit = False

    @property
    def vendor(self) -> Callable[..., None]:
        if not self._op.vendor:
            raise Unfit(f"{self._op.name} has no library call", "a library that does this")
        product = self._op.vendor(self._call)
        self._card.require_multipliable(product)
        multiply = self._trace.early(functools.lru_cache(MAX_REMEMBERED)(self._card.multiplier), *product)
        return lambda *tensors: self._trace.do(multiply, self._stream, *(tensor.address for tensor in tensors))

    def launch(self, entry: str, grid: Sequence[Number], **geometry: Any) -> Callable[..., None]:
        launch = self._card.launch(self._folder / f"{entry}.cubin", grid, **geometry)
        self.may_not_fit |= launch.may_not_fit
        return functools.partial(launch.write, self._trace, self._stream)

    def tensor_map(self, shape: list[Number], strides: list[Number], box: list[Number], swizzle: int) -> Any:
        return lambda tensor: self._card.tensor_map(tensor.itemsize, shape, strides, box, swizzle).write(
            self._trace, tensor.address
        )

    def scratch(self, shape: Sequence[Number], dtype: str) -> Pointer:
        start = padded(self.scratch_bytes)
        self.scratch_bytes = start + ITEMSIZES[dtype] * math.prod(shape)
        return Pointer(self._scratch + start, ITEMSIZES[dtype])
