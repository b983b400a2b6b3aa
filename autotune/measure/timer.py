"""Times calls as a server sees them: replayed from a CUDA graph, on inputs that are not in L2."""

import ctypes
import functools
import random
import statistics
from collections.abc import Sequence
from typing import Any

import torch

from ..ops.problem import Function, Problem, Tensors, timing_inputs, turns
from ..runtime.signature import Shape
from .turns import alone

L2_MULTIPLE = 4  # the inputs of one rotation total at least this many L2 sizes
MAX_SETS = 256
HEAD_START_US = 500  # of the host over the GPU, so that no launch delay is timed


def touched_bytes(problem: Problem, shape: Shape, tensors: Tensors) -> int:
    """What one call moves. Of a cache, which other sets may share, only the streamed part counts."""
    if own := getattr(problem, "touched_bytes", None):
        return int(own(shape, tensors))
    streamed = problem.streamed(shape, tensors)
    others = (value for value in tensors.values() if isinstance(value, torch.Tensor))
    storage = streamed.untyped_storage().data_ptr()
    return streamed.nbytes + sum(other.nbytes for other in others if other.untyped_storage().data_ptr() != storage)


def rotation(problem: Problem, shape: Shape, made: Sequence[Tensors] = (), most: int = MAX_SETS) -> list[Tensors]:
    """Sets of tensors that push each other out of L2, unless that takes more than `most`. It starts with `made`."""
    sets = list(made)
    lacking = _l2_bytes() * L2_MULTIPLE - sum(touched_bytes(problem, shape, tensors) for tensors in sets)
    while len(sets) < 2 or len(sets) % turns(problem) or (lacking > 0 and len(sets) < most):
        sets.append({**timing_inputs(problem, shape, "cuda", len(sets)), **problem.outputs(shape, "cuda")})
        lacking -= touched_bytes(problem, shape, sets[-1])
    return sets


def _l2_bytes() -> int:
    return int(torch.cuda.get_device_properties().L2_cache_size)


@functools.cache
def _filler() -> torch.Tensor:
    """Reading it leaves nothing else in L2."""
    return torch.zeros(L2_MULTIPLE * _l2_bytes() // 4, device="cuda")


def glance(function: Function, tensors: Tensors) -> float:
    """Microseconds for one eager call. It is mostly the host's time, unless the kernel is slow."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    function(**tensors)
    start.record()
    function(**tensors)
    end.record()
    end.synchronize()
    return 1e3 * float(start.elapsed_time(end))


@functools.cache
def _libcuda() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _driver(name: str, *arguments: Any) -> None:
    if status := getattr(_libcuda(), name)(*arguments):
        raise RuntimeError(f"{name} failed with status {status}")


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


@functools.cache
def _pool_owner() -> torch.cuda.CUDAGraph:
    """Replays run one at a time, so they share this graph's memory. A pool for each would fill the GPU."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(_capture_stream()):
        graph.capture_begin()
        torch.zeros(1, device="cuda")
        graph.capture_end()
    return graph


def _last_nodes(stream: torch.cuda.Stream) -> list[int]:
    """What the next work that is captured on `stream` will depend on."""
    status, nodes, count = ctypes.c_int(), ctypes.POINTER(ctypes.c_uint64)(), ctypes.c_size_t()
    answers = map(ctypes.byref, (nodes, ctypes.c_void_p(), count))  # the second is for the edges' data
    _driver(
        "cuStreamGetCaptureInfo_v3", ctypes.c_void_p(stream.cuda_stream), ctypes.byref(status), None, None, *answers
    )
    return [nodes[i] for i in range(count.value)]


class Replay:
    """`rounds` rotations of one function as a graph.

    Kernels that ask for programmatic dependent launch may overlap the call before. A `chained` replay lets them; a
    serial one makes the edges between calls ordinary, and keeps those within a call.

    `own_pool` is for calls that allocate gigabytes: their memory is never held twice, and goes with the replay.
    """

    def __init__(
        self, function: Function, sets: Sequence[Tensors], rounds: int, *, chained: bool = False, own_pool: bool = False
    ) -> None:
        self.calls = len(sets) * rounds
        self._graph = torch.cuda.CUDAGraph(keep_graph=True)
        stream, pool, ends = _capture_stream(), None if own_pool else _pool_owner().pool(), set[int]()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            function(**sets[0])  # loads modules and makes library workspaces outside the capture
            stream.synchronize()
            if own_pool:
                torch.cuda.empty_cache()
            self._graph.capture_begin(pool=pool)
            try:
                for tensors in list(sets) * rounds:
                    ends.update(() if chained else _last_nodes(stream))
                    function(**tensors)
            finally:
                self._graph.capture_end()
        if ends:
            self._separate_calls(ends)
        self._graph.instantiate()
        handles = self._graph.raw_cuda_graph_exec(), torch.cuda.current_stream().cuda_stream
        _driver("cuGraphUpload", *map(ctypes.c_void_p, handles))  # or its first run would include that

    def _separate_calls(self, ends: set[int]) -> None:
        """`ends` are the last nodes of every call that another follows."""
        graph, count = ctypes.c_void_p(self._graph.raw_cuda_graph()), ctypes.c_size_t()
        _driver("cuGraphGetEdges_v2", graph, None, None, None, ctypes.byref(count))
        sources, targets, kinds = ((ctypes.c_uint64 * count.value)() for _ in range(3))  # an edge's data is 8 bytes
        _driver("cuGraphGetEdges_v2", graph, sources, targets, kinds, ctypes.byref(count))
        if not ends <= set(sources):
            raise RuntimeError("the calls did not capture one after another")
        if between := [edge for edge in zip(sources, targets, kinds, strict=True) if edge[2] and edge[0] in ends]:
            sources, targets, kinds = ((ctypes.c_uint64 * len(between))(*part) for part in zip(*between, strict=True))
            _driver("cuGraphRemoveDependencies_v2", graph, sources, targets, kinds, ctypes.c_size_t(len(between)))
            _driver("cuGraphAddDependencies_v2", graph, sources, targets, None, ctypes.c_size_t(len(between)))

    def run(self) -> None:
        self._graph.replay()


def interleave(
    replays: Sequence[Replay], times: int, rest_us: float = 0, empties_l2: bool = False
) -> list[list[float]]:
    """Microseconds a call, for each replay each of `times` times.

    Taking turns in a changing order shares any drift of the clock among them. Before a replay the GPU idles for
    `rest_us` a call: after 50 ms of unbroken products, the power limit moves its clock in steps of up to 15%.
    """
    shuffler = random.Random(0)
    order = [i for _ in range(times) for i in shuffler.sample(range(len(replays)), len(replays))]
    marks = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in order]
    cycles_per_us = torch.cuda.get_device_properties().clock_rate / 1e3
    with alone():
        torch.cuda._sleep(int(cycles_per_us * HEAD_START_US))
        for i, (start, end) in zip(order, marks, strict=True):
            torch.cuda._sleep(int(cycles_per_us * rest_us * replays[i].calls))
            if empties_l2:
                _filler().sum()
            start.record()
            replays[i].run()
            end.record()
        torch.cuda.synchronize()
    samples: list[list[float]] = [[] for _ in replays]
    for i, (start, end) in zip(order, marks, strict=True):
        samples[i].append(1e3 * start.elapsed_time(end) / replays[i].calls)
    return samples


def spread(samples: Sequence[float]) -> float:
    """The interquartile range."""
    low, _, high = statistics.quantiles(samples, n=4, method="inclusive")
    return high - low
