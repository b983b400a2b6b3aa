"""Times calls as a server sees them: replayed from a CUDA graph, on inputs that are not in L2."""

import ctypes
import functools
import itertools
import random
import statistics
from collections.abc import Sequence
from typing import Any

import torch

from ..ops.problem import Function, Problem, Tensors
from ..runtime.signature import Shape

L2_MULTIPLE = 4  # the inputs of one rotation total at least this many L2 sizes
MAX_SETS = 256


def rotation(problem: Problem, shape: Shape) -> list[Tensors]:
    """Sets of tensors that push each other out of L2. Only below 1/64 of L2 a set does MAX_SETS leave some in."""

    def fresh() -> Tensors:
        return {**problem.inputs(shape, "cuda"), **problem.outputs(shape, "cuda")}

    first = fresh()
    cold_bytes = L2_MULTIPLE * torch.cuda.get_device_properties().L2_cache_size
    more = cold_bytes // sum(tensor.nbytes for tensor in first.values())
    return [first, *(fresh() for _ in range(min(max(more, 1), MAX_SETS - 1)))]


@functools.cache
def _libcuda() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _driver(name: str, *arguments: Any) -> None:
    if status := getattr(_libcuda(), name)(*arguments):
        raise RuntimeError(f"{name} failed with status {status}")


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


class Replay:
    """`rounds` rotations of one function as a graph.

    Kernels that ask for programmatic dependent launch may overlap the call before. A `chained` replay lets them; a
    serial one makes the edges between calls ordinary, and keeps those within a call.
    """

    def __init__(self, function: Function, sets: Sequence[Tensors], rounds: int, *, chained: bool = False) -> None:
        self.calls = len(sets) * rounds
        self._graph = torch.cuda.CUDAGraph(keep_graph=True)
        stream = _capture_stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            function(**sets[0])  # loads modules and makes library workspaces outside the capture
            stream.synchronize()
            self._graph.capture_begin()
            try:
                for tensors in list(sets) * rounds:
                    function(**tensors)
            finally:
                self._graph.capture_end()
        if not chained:
            self._separate_calls()
        self._graph.instantiate()

    def _separate_calls(self) -> None:
        graph, count = ctypes.c_void_p(self._graph.raw_cuda_graph()), ctypes.c_size_t()
        _driver("cuGraphGetEdges_v2", graph, None, None, None, ctypes.byref(count))
        sources, targets, kinds = ((ctypes.c_uint64 * count.value)() for _ in range(3))  # an edge's data is 8 bytes
        _driver("cuGraphGetEdges_v2", graph, sources, targets, kinds, ctypes.byref(count))
        if not any(kinds):
            return
        leaving = {edge[0]: edge for edge in zip(sources, targets, kinds, strict=True)}
        line = [leaving[min(set(sources) - set(targets))]]
        while line[-1][1] in leaving:
            line.append(leaving[line[-1][1]])
        per_call, uneven = divmod(len(line) + 1, self.calls)
        if uneven or len(line) != count.value:
            raise RuntimeError("the calls did not capture as one line of equal parts")
        if between := [edge for edge in line[per_call - 1 :: per_call] if edge[2]]:
            sources, targets, kinds = ((ctypes.c_uint64 * len(between))(*part) for part in zip(*between, strict=True))
            _driver("cuGraphRemoveDependencies_v2", graph, sources, targets, kinds, ctypes.c_size_t(len(between)))
            _driver("cuGraphAddDependencies_v2", graph, sources, targets, None, ctypes.c_size_t(len(between)))

    def run(self) -> None:
        self._graph.replay()


def interleave(replays: Sequence[Replay], turns: int) -> list[list[float]]:
    """Microseconds a call, for each replay in each turn.

    Taking turns shares any drift of the clock among them. The order changes, because under the power limit a replay's
    clock depends on what ran just before it.
    """
    shuffler = random.Random(0)
    order = [i for _ in range(turns) for i in shuffler.sample(range(len(replays)), len(replays))]
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(len(order) + 1)]
    for replay in replays:  # uploads each graph, and keeps the GPU busy so that no launch delay is timed
        replay.run()
    marks[0].record()
    for i, mark in zip(order, marks[1:], strict=True):
        replays[i].run()
        mark.record()
    marks[-1].synchronize()
    samples: list[list[float]] = [[] for _ in replays]
    for i, (start, end) in zip(order, itertools.pairwise(marks), strict=True):
        samples[i].append(1e3 * start.elapsed_time(end) / replays[i].calls)
    return samples


def spread(samples: Sequence[float]) -> float:
    """The interquartile range."""
    low, _, high = statistics.quantiles(samples, n=4, method="inclusive")
    return high - low
