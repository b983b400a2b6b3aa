"""The pretended graphs must go wrong where real ones would, or the tests that rest on them prove nothing."""

import pytest
import torch

from benchmarks.serving.no_gpu.graphs import Graph, capture, kernel


@pytest.fixture(autouse=True)
def inference():
    with torch.inference_mode():
        yield


def test_a_replay_follows_the_captured_memory_and_no_other():
    weight, x = torch.nn.Parameter(torch.tensor([2.0, 3.0]), requires_grad=False), torch.ones(2, 2).half()
    with capture(graph := Graph()):
        out = x.T.reshape(2, 2).float() * weight

    x[0] = 5
    weight.data = torch.zeros(2)
    graph.replay()

    assert out.tolist() == [[10, 3], [10, 3]]


def test_a_replay_freezes_python_but_not_what_a_kernel_reads():
    length, frozen, followed = torch.tensor(1), torch.zeros(3), torch.zeros(3)

    def count(out):
        out[: int(length)] += 1

    with capture(graph := Graph()):
        count(frozen)
        kernel(count)(followed)

    length.fill_(3)
    graph.replay()

    assert (frozen.tolist(), followed.tolist()) == ([2, 0, 0], [2, 1, 1])
