"""Runs a Triton kernel on the CPU, through its real launch plan and the accuracy gate."""

import os
import runpy
import string
from collections import defaultdict

import torch

from autotune.codegen.plan import TRITON_HIDDEN_ARGUMENTS
from autotune.codegen.recipe import recipe_for
from autotune.measure import gate
from autotune.ops.problem import problem
from autotune.runtime.arguments import DTYPES
from autotune.runtime.plans import load_plan
from autotune.runtime.qkv_a_gemm.function import describe_call
from tests.kernels.sample import SPACE
from tests.samples import A100, OP


class Interpreter:
    """Takes the place of the launcher's Device, and turns addresses back into tensors."""

    def __init__(self, candidate, folder):
        recipe = recipe_for(SPACE, candidate, {"dtype": "fp16"}, A100.arch)
        (folder / "plan.py").write_text(string.Template(recipe.plan).substitute(defaultdict(int)))
        (folder / "source.py").write_text(recipe.source)
        self.plan, self.kernels, self.tensors = load_plan(folder), runpy.run_path(str(folder / "source.py")), {}

    def __call__(self, x, weight, out, static_weight=False):
        self.tensors = {tensor.data_ptr(): tensor for tensor in (x, weight, out)}
        self.plan.bind(describe_call(x, weight, out, static_weight), A100, self)(x, weight, out)

    def scratch(self, shape, dtype):
        tensor = gate.poison(torch.empty(shape, dtype=DTYPES[dtype]))
        self.tensors[tensor.data_ptr()] = tensor
        return tensor

    def launch(self, entry, grid, **_):
        def run(*arguments):
            own = arguments[: -len(TRITON_HIDDEN_ARGUMENTS)]
            self.kernels[entry][tuple(grid)](*(self.tensors.get(argument, argument) for argument in own))

        return run


def error_in_the_gate(candidate, shape, folder):
    """Needs a process that has not imported Triton yet."""
    os.environ["TRITON_INTERPRET"] = "1"
    return gate.verify(problem(OP.name), Interpreter(candidate, folder), shape, "cpu", gaps=True)
