"""Runs the Triton kernels on the CPU, through their real launch plans and the accuracy gate.

In fp16 only: the interpreter's bf16 product is wrong.
"""

import runpy
import string
from collections import defaultdict

import pytest
import torch

from autotune.codegen.plan import TRITON_HIDDEN_ARGUMENTS
from autotune.codegen.recipe import recipe_for
from autotune.measure import gate
from autotune.ops.problem import problem
from autotune.runtime.arguments import DTYPES
from autotune.runtime.plans import load_plan
from autotune.runtime.qkv_a_gemm.function import describe_call
from tests.kernels.sample import SPACE, covering
from tests.samples import A100, OP, shape

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:triton")


class Interpreter:
    """Takes the place of the launcher's Device, and turns addresses back into tensors."""

    def __init__(self, candidate, folder):
        recipe = recipe_for(SPACE, candidate, {"dtype": "fp16"}, A100.arch)
        (folder / "plan.py").write_text(string.Template(recipe.plan).substitute(defaultdict(int)))
        (folder / "source.py").write_text(recipe.source)
        self.plan, self.kernels, self.tensors = load_plan(folder), runpy.run_path(str(folder / "source.py")), {}

    def __call__(self, x, weight, out):
        self.tensors = {tensor.data_ptr(): tensor for tensor in (x, weight, out)}
        self.plan.bind(describe_call(x, weight, out, False), A100, self)(x, weight, out)

    def scratch(self, shape, dtype):
        tensor = gate.poison(torch.empty(shape, dtype=DTYPES[dtype]))
        self.tensors[tensor.data_ptr()] = tensor
        return tensor

    def launch(self, entry, grid, **_):
        def run(*arguments):
            own = arguments[: -len(TRITON_HIDDEN_ARGUMENTS)]
            self.kernels[entry][tuple(grid)](*(self.tensors.get(argument, argument) for argument in own))

        return run


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")


@pytest.mark.parametrize(("m", "n", "k"), [(1, 8, 8), (35, 136, 1096), (130, 520, 72)])
@pytest.mark.parametrize("candidate", covering("portable", A100), ids=str)
def test_partial_tiles_and_empty_splits_pass_the_gate(tmp_path, candidate, m, n, k):
    error = gate.verify(problem(OP.name), Interpreter(candidate, tmp_path), shape(m, n, k, "fp16"), "cpu", gaps=True)
    assert error < 2**-11


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (33, 65, 129)])
def test_the_last_fallback_takes_odd_sizes(tmp_path, m, n, k):
    kernel = Interpreter(SPACE.fallbacks[-1], tmp_path)
    assert gate.verify(problem(OP.name), kernel, shape(m, n, k, "fp16"), "cpu", gaps=True) < 2**-11
