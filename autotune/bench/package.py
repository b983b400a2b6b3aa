"""The part of `tilefit bench` that runs in the GPU process."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from ..emit.cached import import_package
from ..measure import gate, rig
from ..measure.reports import Failure
from ..ops.problem import problem
from ..runtime.signature import Shape
from . import Benchmark

BURSTS, BURST_CALLS = 9, 20  # too few to fill the launch queue


def host_us(calls: Sequence[Callable[[], object]]) -> list[float]:
    """The host's time for each call: the best of several bursts, taken in turn."""

    def burst(call: Callable[[], object]) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(BURST_CALLS):
            call()
        return (time.perf_counter() - start) * 1e6 / BURST_CALLS

    return [min(times) for times in zip(*([burst(call) for call in calls] for _ in range(BURSTS)), strict=True)]


def benchmark(op: str, shape: Shape, package: Path, reader: Path) -> Benchmark | Failure:
    case, function = problem(op), getattr(import_package(package), op)
    try:
        error = gate.verify(case, function, shape, "cuda")
    except gate.Wrong as wrong:
        return Failure(f"wrong: {wrong}")
    race = rig.race_functions(op, shape, [case.as_served(function)], reader)
    inputs = case.inputs(shape, "cuda").values()
    return Benchmark(race, error, *host_us([lambda: function(*inputs), case.eager_baseline(*inputs)]))
