"""Runs a Triton kernel on the CPU, through its real launch plan and the accuracy gate."""

import contextlib
import ctypes
import dataclasses
import inspect
import os
import runpy
import string
import tempfile
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

from autotune.codegen.functions import function_of
from autotune.codegen.plan import TRITON_HIDDEN_ARGUMENTS
from autotune.codegen.recipe import recipe_for
from autotune.measure import gate
from autotune.ops import operation, operation_names
from autotune.ops.problem import problem
from autotune.runtime.dispatch import Dispatcher
from autotune.runtime.layer import TABLE
from autotune.runtime.layer.kernels import Kernels
from autotune.runtime.layer.module import Layer
from autotune.runtime.plans import load_plan
from autotune.runtime.promises import Reports
from autotune.runtime.selection import Catalog
from autotune.runtime.tensors import DTYPES
from benchmarks.serving.no_gpu.interpreter import remembering
from tests.covering import space_of
from tests.samples import A100, OP

MODULES = {}  # by their source, since the interpreter rewrites each function at its first call


@contextlib.contextmanager
def without_idle_work():
    """For one launch. Among that work are overflow checks that Triton discards."""
    from triton.runtime import interpreter

    quick, builder = remembering(interpreter), interpreter.interpreter_builder
    options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    with mock.patch.multiple(interpreter, **quick), mock.patch.object(builder, "options", options):
        yield


class HostCard:
    """Takes the place of the launcher's Card. A subclass says how to launch."""

    gpu, index, has_others = A100, 0, False

    def __init__(self, folder, ops=None):
        """References serve any operation but `ops`."""
        self.folder, self.ops, self.recipes = folder, ops, {}
        self._words = ctypes.create_string_buffer(Reports.SIZE)
        self.reports = Reports(ctypes.addressof(self._words))

    def write(self, space, candidate, form):
        """Gives the kernel's folder."""
        recipe, folder = recipe_for(space, candidate, form, self.gpu.arch), Path(tempfile.mkdtemp(dir=self.folder))
        (folder / "plan.py").write_text(string.Template(recipe.plan).substitute(defaultdict(int)))
        (folder / "source.py").write_text(recipe.source)
        self.recipes[folder] = recipe
        return folder

    def runs(self, op):
        return self.ops is None or op in self.ops

    def current(self, kernels):
        return contextlib.nullcontext()

    def current_stream(self, index):
        return 0

    def empty(self, shape, strides, dtype):
        return torch.empty_strided(shape, strides, dtype=torch.float32).fill_(77).to(dtype)

    def scratch(self, size):
        return gate.poison(torch.empty(size, dtype=torch.uint8))

    def launcher(self, run, grid):
        return SimpleNamespace(may_not_fit=False, write=lambda trace, _, *given: trace.do(run, tuple(grid), *given))


class Interpreter(HostCard):
    """It needs a process that has not imported Triton yet."""

    def __init__(self, folder, ops=None):
        os.environ["TRITON_INTERPRET"] = "1"
        super().__init__(folder, ops)

    def launch(self, cubin, grid, **_):
        source = cubin.parent / "source.py"
        if (text := source.read_text()) not in MODULES:
            MODULES[text] = runpy.run_path(str(source))
        kernel = MODULES[text][cubin.stem]
        pointers = next(entry.pointers for entry in self.recipes[cubin.parent].entries if entry.name == cubin.stem)
        declared = [parameter.annotation for parameter in inspect.signature(kernel.fn).parameters.values()]

        @without_idle_work()
        def run(grid, *arguments):
            own = map(_scalar, arguments[: -len(TRITON_HIDDEN_ARGUMENTS)], declared)
            kernel[grid](*(_pointer(arguments[i], pointers[i]) if i in pointers else one for i, one in enumerate(own)))

        return self.launcher(run, grid)


def _scalar(value, declared):
    """The interpreter would give an integer the width that its value needs, whatever the kernel declares."""
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    if declared is tl.int64:
        return tl.tensor(TensorHandle(np.array([value], np.int64), declared), declared)
    return int(value) if isinstance(value, bool) else value


def _pointer(address, dtype):
    dtype = torch.uint8 if dtype == "fp8" else DTYPES[dtype]
    if not address:
        return torch.empty(0, dtype=dtype)
    return torch.frombuffer((ctypes.c_char * 8).from_address(address), dtype=dtype)[:1]


class Portable(Dispatcher):
    """Takes `candidate`, or else the first Triton fallback that fits."""

    def __init__(self, op, card, candidate=None):
        super().__init__(operation(op).signature, Catalog({}, {}), card.folder)
        self.card, self.candidate = card, candidate

    def choose(self, call, gpu, *_):
        space = space_of(self.op.name)
        form = space.op.form(call._asdict())
        portable = (c for c in space.fallbacks_for(form, gpu.arch) if space.variants[c.variant].backend == "triton")
        for candidate in [self.candidate] if self.candidate else portable:
            folder = self.card.write(space, candidate, form)
            if not load_plan(folder).broken_constraint(call, gpu):
                return folder
        raise gate.Wrong(f"no kernel takes {call}")


class Interpreted:
    """Its attributes are the operations."""

    __name__ = "autotune"  # as a package's, which holds its runtime

    def __init__(self, folder, candidate=None, ops=None, card=Interpreter):
        self.card = card(folder, ops)
        self.check_promises = self.card.reports.raise_any
        self.dispatchers = {op: Portable(op, self.card, candidate) for op in operation_names() if op != TABLE}

    def layer_class(self, *, is_reference=False):
        cards = () if is_reference else (lambda device: self.card,)

        class MLALayer(Layer, kernels=Kernels(self.dispatchers, {}, *cards)): ...

        return MLALayer

    def __getattr__(self, op):
        setattr(self, op, function_of(op, self.dispatchers, lambda device: self.card))
        return vars(self)[op]


def error_in_the_gate(candidate, shape, folder, op=OP.name):
    return gate.verify(problem(op), getattr(Interpreted(folder, candidate), op), shape, "cpu", gaps=True)


def run_case(case, folder, ops=None):
    """One that takes a package, a device and a dtype. In fp16, as the interpreter gets bf16 wrong."""
    case(Interpreted(folder, ops=ops), "cpu", torch.float16)


def run_trial(case, kind, op, form, folder, candidate=None):
    """One that takes a `kind` of a function, a device and a form."""
    case(kind(getattr(Interpreted(folder, candidate), op), "cpu", form))
