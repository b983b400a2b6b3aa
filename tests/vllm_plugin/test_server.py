"""`vllm serve MODEL --attention-backend TILEFIT_MLA`, over HTTP. Data parallelism needs the server too."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from benchmarks.serving.environment import BACKEND
from tests.vllm_plugin.judging import Judge, Served, kind_of
from tests.vllm_plugin.models import DENSE, SPARSE, prompts_of
from tests.vllm_plugin.server import Server, write_tokenizer


@pytest.fixture
def serve(launch, model, device, tmp_path):
    def served(name, **settings):
        folder, tokenizer = model(name), write_tokenizer(tmp_path / "tokenizer")
        backends = [{"attention_backend": BACKEND}, {}][: 1 + (device == "cuda")]
        with ThreadPoolExecutor() as pool:
            servers = pool.map(lambda backend: Server(launch, folder, tokenizer, **settings, **backend), backends)
            return Served(Judge(folder, device), device, *servers)

    return served


def test_one_flag_makes_the_server_use_our_layer(serve, device):
    steps = serve(DENSE, enforce_eager=device == "cpu").check(prompts_of(device, 5, 150), 4)

    assert sum(sum(step["counts"]) for step in steps) > 150


@pytest.mark.slow
@pytest.mark.parametrize("tensor_parallel_size", [1, 2])
@pytest.mark.parametrize("name", [DENSE, SPARSE])
def test_data_parallel_ranks_serve_unequal_batches(serve, device, name, tensor_parallel_size):
    """The experts make the ranks step together: one is padded to the other's size, and runs dummies when it is idle."""
    if device == "cuda" and torch.cuda.device_count() < 2 * tensor_parallel_size:
        pytest.skip("needs more GPUs")
    sizes = {"data_parallel_size": 2, "tensor_parallel_size": tensor_parallel_size, "api_server_count": 1}
    served = serve(name, enable_expert_parallel=True, data_parallel_address="127.0.0.1", **sizes)

    steps = served.check(prompts_of(device, 5, 150, 9, 40, 3), 6)

    assert "full" in map(kind_of, steps)
