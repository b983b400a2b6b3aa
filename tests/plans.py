"""Dispatch over real launch plans, with nothing compiled, and a card that only writes down what it is asked."""

import collections
import contextlib
import ctypes
import string
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from autotune.codegen.functions import function_of
from autotune.codegen.plan import Resolved
from autotune.ops import operation
from autotune.runtime.dispatch import Dispatcher
from autotune.runtime.promises import Reports
from autotune.runtime.selection import Catalog
from tests.samples import H100


def dispatcher_for(listing, folder, kind=Dispatcher):
    for name, (candidate, form, arch) in listing.orders.items():
        plan = Resolved(listing.space.variants[candidate.variant], candidate, form, arch).plan()
        (folder / name).mkdir(parents=True)
        (folder / name / "plan.py").write_text(string.Template(plan).substitute(collections.defaultdict(lambda: 32)))
    return kind(listing.space.op.signature, listing.catalog, folder)


class Recorder:
    """Takes the place of the launcher's Card, for CPU tensors. No kernel runs."""

    gpu, index, has_others, stream = H100, 0, False, 0

    def __init__(self):
        self.launches, self.allocations = [], []
        self._words = ctypes.create_string_buffer(Reports.SIZE)
        self.reports = Reports(ctypes.addressof(self._words))

    def runs(self, op):
        return True

    def current(self, kernels):
        return contextlib.nullcontext()

    def current_stream(self, index):
        return self.stream

    def empty(self, shape, strides, dtype):
        return torch.empty_strided(shape, strides, dtype=dtype)

    def scratch(self, size):
        self.allocations.append(size)
        return self.empty((size,), (1,), torch.uint8)

    def launch(self, cubin, grid, **geometry):
        def write(trace, stream, *arguments):
            trace.do(self.launches.append, (stream, cubin, tuple(grid), tuple(geometry.items()), arguments))

        return SimpleNamespace(may_not_fit=False, write=write)

    def tensor_map(self, itemsize, shape, strides, box, swizzle):
        layout = itemsize, tuple(shape), tuple(strides), tuple(box), swizzle
        return SimpleNamespace(write=lambda trace, address: (address, *layout))

    def require_multipliable(self, product):
        pass

    def multiplier(self, *product):
        return lambda stream, *addresses: self.launches.append((stream, "cublas", product, addresses))


def call_of(op, **arguments):
    """What dispatch is told of a call with those arguments."""

    class Telling(Dispatcher):
        def choose(self, call, *_):
            raise LookupError(call)

    dispatcher = Telling(operation(op).signature, Catalog({}, {}), Path())
    with pytest.raises(LookupError) as told:
        function_of(op, {op: dispatcher}, lambda device: Recorder())(**arguments)
    return told.value.args[0]
