"""Runs a function of tensors as a CUDA graph."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all graphs, because cuBLAS keeps a workspace for each stream that it has met."""
    return torch.cuda.Stream(device)


class Replayed:
    """Each call does the function's work exactly once: the first eagerly, as a warm-up, and the others by replay.

    The arguments must keep their shapes. A result holds only until the next call.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.is_warm = function, False
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, *tensors: Tensor) -> Any:
        if not self.is_warm:
            self.is_warm = True
            return self.function(*tensors)
        with torch.cuda.device(tensors[0].device):
            self.graph = self.graph or self._capture(tensors)
            for held, tensor in zip(self.inputs, tensors, strict=True):
                held.copy_(tensor)
            self.graph.replay()
        return self.result

    @torch.inference_mode(False)  # or the graph could not be replayed outside that mode
    @torch.no_grad()
    def _capture(self, tensors: tuple[Tensor, ...]) -> torch.cuda.CUDAGraph:
        self.inputs = [torch.empty_like(tensor) for tensor in tensors]
        graph, stream = torch.cuda.CUDAGraph(), _capture_stream(tensors[0].device)
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            self.result = self.function(*self.inputs)
        return graph
