"""Each test runs on the CPU and on a GPU, and `run` executes a snippet of docs/engine-calls.md there."""

import warnings

import pytest
import torch
from torch.utils._pytree import tree_map_only

import autotune
from tests.engines.snippets import SNIPPETS, called_operations
from tests.packages import untuned_package


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def kernels(builder, device):
    """A GPU gets the shipped tables, since tuned kernels ask the most of a layout."""
    with warnings.catch_warnings(action="ignore"):
        return autotune.load() if device == "cuda" else untuned_package(builder, called_operations())


@pytest.fixture
def run(kernels, device):
    def moved(tensor):
        """With its strides, and with whatever lies in its gaps."""
        whole = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).to(device, copy=True)
        return whole.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def execute(heading, **given):
        """Gives the snippet's variables, on the CPU."""
        names = tree_map_only(torch.Tensor, moved, given) | {"mla_kernels": kernels, "torch": torch}
        exec(SNIPPETS[heading], names)
        return {name: value.cpu() for name, value in names.items() if torch.is_tensor(value)}

    torch.manual_seed(0)
    return execute
