"""Runs a Triton kernel on the CPU, through its real launch plan and the accuracy gate."""

import contextlib
import dataclasses
import functools
import os
import runpy
import string
import tempfile
from collections import defaultdict
from importlib import import_module
from pathlib import Path
from unittest import mock

import torch

from autotune.codegen.plan import TRITON_HIDDEN_ARGUMENTS
from autotune.codegen.recipe import recipe_for
from autotune.measure import gate
from autotune.ops import operation
from autotune.ops.problem import problem
from autotune.runtime.arguments import DTYPES
from autotune.runtime.plans import load_plan
from autotune.runtime.promises import Reports
from autotune.spaces.space import load_space
from tests.samples import A100, OP


@contextlib.contextmanager
def without_idle_work():
    """For one launch. Triton would patch its language again at each helper's call, and discard its overflow checks."""
    from triton.runtime import interpreter

    patch, builder, scopes = interpreter._patch_lang, interpreter.interpreter_builder, {}

    def patch_once(function):
        if (module := id(function.__globals__)) not in scopes:
            scopes[module] = patch(function)
        return scopes[module]

    options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    with mock.patch.object(interpreter, "_patch_lang", patch_once), mock.patch.object(builder, "options", options):
        yield


class Words:
    """Reports, in a tensor."""

    def __init__(self):
        self.memory = torch.empty(Reports.SIZE // 4, dtype=torch.int32)
        self.reports = Reports(self.memory.data_ptr())


class Interpreter:
    """Takes the place of the launcher's Device, and turns addresses back into tensors.

    Needs a process that has not imported Triton yet, and a `folder` of its own.
    """

    def __init__(self, space, candidate, form, folder, words=None):
        os.environ["TRITON_INTERPRET"] = "1"
        recipe = recipe_for(space, candidate, form, A100.arch)
        (folder / "plan.py").write_text(string.Template(recipe.plan).substitute(defaultdict(int)))
        (folder / "source.py").write_text(recipe.source)
        self.plan, self.kernels, self.tensors = load_plan(folder), runpy.run_path(str(folder / "source.py")), {}
        self.pointers = {entry.name: entry.pointers for entry in recipe.entries}
        self.words = words or Words()
        self.reports = {promise.name: self.words.reports.address(promise) for promise in space.op.signature.promises}

    def run(self, call, *arguments):
        """`arguments` are the plan's: its tensors, then its scalars."""
        assert not self.plan.broken_constraint(call, A100)
        self.tensors = {value.data_ptr(): value for value in arguments if isinstance(value, torch.Tensor)}
        self.tensors |= {word.data_ptr(): word for word in self.words.memory.split(1)}
        self.plan.bind(call, A100, self)(*arguments)

    def scratch(self, shape, dtype):
        tensor = gate.poison(torch.empty(shape, dtype=DTYPES[dtype]))
        self.tensors[tensor.data_ptr()] = tensor
        return tensor

    def pointer(self, address, dtype):
        dtype = torch.uint8 if dtype == "fp8" else DTYPES[dtype]
        return self.tensors[address].view(dtype) if address else torch.empty(0, dtype=dtype)

    def launch(self, entry, grid, **_):
        @without_idle_work()
        def run(*arguments):
            own, pointers = enumerate(arguments[: -len(TRITON_HIDDEN_ARGUMENTS)]), self.pointers[entry]
            self.kernels[entry][tuple(grid)](*(self.pointer(a, pointers[i]) if i in pointers else a for i, a in own))

        return run


class Interpreted:
    """Its attributes are the operations. They run `candidate`, or else the first Triton fallback that fits."""

    def __init__(self, folder, candidate=None):
        self.folder, self.candidate, self.space = folder, candidate, None
        self.words = Words()
        self.check_promises = self.words.reports.raise_any

    def __getattr__(self, op):
        def run(*arguments, **keywords):
            self.space = load_space(operation(op))
            with mock.patch.object(torch.Tensor, "is_cuda", True):
                return import_module(f"autotune.runtime.{op}.function").launcher(self)(*arguments, **keywords)

        return run

    def bind(self, call, _index, _vendor=None, batch_invariant=False):
        call = call._make(int(value) if isinstance(value, bool) else value for value in call)  # as a launch packs them
        space, form = self.space, self.space.op.form(call._asdict())
        portable = (c for c in space.fallbacks if space.variants[c.variant].backend == "triton")
        for candidate in [self.candidate] if self.candidate else portable:
            interpreter = Interpreter(space, candidate, form, Path(tempfile.mkdtemp(dir=self.folder)), self.words)
            if not interpreter.plan.broken_constraint(call, A100):
                return functools.partial(interpreter.run, call)
        raise gate.Wrong(f"no kernel takes {call}")


def error_in_the_gate(candidate, shape, folder, op=OP.name):
    return gate.verify(problem(op), getattr(Interpreted(folder, candidate), op), shape, "cpu", gaps=True)
