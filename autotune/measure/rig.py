"""What runs in the GPU process. Each kernel is called through the runtime that the emitted package holds."""

import ctypes
import functools
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ..errors import UserError
from ..ops import operation
from ..ops.problem import Function, Tensors, problem
from ..runtime.launcher import describe_gpu
from ..runtime.signature import Shape
from . import floor, gate, timer
from .pinned import pinned
from .reports import Failure, Host, Probe, Race, Timing

TRIAL_CALLS, TRIAL_TURNS = 40, 5
LAG_CALLS, LAG_TURNS = 20, 3
RACE_CALLS, RACE_TURNS = 200, 9
REPLAY_LIMIT_US = 2000  # a replay of slow calls has fewer of them
CLEAR_LOSS = 1.15  # a candidate this much slower than the best gets no second replay


def describe_host() -> Host:
    if not torch.cuda.is_available():
        raise UserError("this command needs a CUDA GPU, and torch finds none. Run it on the card that you serve with.")
    torch.backends.cuda.matmul.allow_tf32 = False  # the gate's reference is true float32
    gpu, version = describe_gpu(0), ctypes.c_int()
    if gpu.arch < 80:
        raise UserError(f"{gpu.name} has no bf16 tensor cores. Use a card of compute capability 8.0 or later.")
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    driver = f"CUDA {version.value // 1000}.{version.value % 1000 // 10}"
    return Host(gpu, {"driver": driver, "torch": str(torch.__version__)})


@functools.lru_cache(maxsize=1)
def _rotation(op: str, shape: tuple[tuple[str, Any], ...]) -> list[Tensors]:
    return timer.rotation(problem(op), dict(shape))


def prepare(op: str, shape: Shape) -> bool:
    """Makes the shape's inputs and answer once, so that lack of memory is never blamed on a kernel."""
    try:
        problem(op).expected(_rotation(op, tuple(shape.items()))[0])
    except torch.OutOfMemoryError:
        return False
    return True


def _replay(op: str, shape: Shape, function: Function, calls: int, *, chained: bool = False) -> timer.Replay:
    sets = _rotation(op, tuple(shape.items()))
    affordable = REPLAY_LIMIT_US / floor.compute_floor_us(operation(op).flops(shape))
    return timer.Replay(function, sets, math.ceil(min(calls, affordable) / len(sets)), chained=chained)


def _served(op: str, kernel: Path) -> Function:
    return problem(op).as_served(pinned(op, kernel))


def verify(op: str, probes: Sequence[Probe]) -> float | Failure:
    """The error on the first probe, if all pass."""
    errors = []
    for kernel, shape, gaps in probes:
        try:
            function = pinned(op, kernel, dirty_scratch=True)
            errors.append(gate.verify(problem(op), function, shape, "cuda", gaps=gaps))
        except gate.Wrong as wrong:
            return Failure(f"wrong: {wrong}" if len(probes) == 1 else f"wrong at {dict(shape)}: {wrong}")
    return errors[0]


def trial(op: str, shape: Shape, kernel: Path, best_us: float) -> float | Failure:
    """The gate, then a quick time."""
    if isinstance(verdict := verify(op, [Probe(kernel, shape)]), Failure):
        return verdict
    replay = _replay(op, shape, _served(op, kernel), TRIAL_CALLS)
    [[first]] = timer.interleave([replay], 1)
    return first if first > CLEAR_LOSS * best_us else statistics.median(timer.interleave([replay], TRIAL_TURNS)[0])


def lag(op: str, shape: Shape, kernel: Path) -> float | Failure:
    if isinstance(verdict := verify(op, [Probe(kernel, shape)]), Failure):
        return verdict
    replays = [_replay(op, shape, function, LAG_CALLS) for function in (_served(op, kernel), problem(op).baseline)]
    ours, baseline = map(statistics.median, timer.interleave(replays, LAG_TURNS))
    return ours / baseline - 1


def race(op: str, shape: Shape, kernels: Sequence[Path], reader: Path) -> Race:
    return race_functions(op, shape, [_served(op, kernel) for kernel in kernels], reader)


def race_functions(op: str, shape: Shape, functions: Sequence[Function], reader: Path) -> Race:
    size = problem(op).streamed(_rotation(op, tuple(shape.items()))[0]).nbytes
    serial = [*functions, problem(op).baseline, floor.reader(problem(op), reader, size)]
    replays = [_replay(op, shape, function, RACE_CALLS) for function in serial]
    replays += [_replay(op, shape, function, RACE_CALLS, chained=True) for function in functions]
    samples = timer.interleave(replays, RACE_TURNS)
    timings = [Timing(statistics.median(times), timer.spread(times)) for times in samples]
    *ours, baseline, read = timings[: len(serial)]
    for i, overlapped in enumerate(timings[len(serial) :]):
        ours[i] = ours[i]._replace(chained_us=overlapped.time_us)
    return Race(ours, baseline, max(read.time_us, floor.compute_floor_us(operation(op).flops(shape))))
