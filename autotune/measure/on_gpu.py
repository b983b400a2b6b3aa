"""What runs in the GPU process. Each kernel is called through the runtime that the emitted package holds."""

import ctypes
import math
import statistics
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from ..errors import UserError
from ..ops import operation
from ..ops.problem import Function, Tensors, problem, turns
from ..runtime.driver import supported_cuda
from ..runtime.launcher import describe_gpu
from ..runtime.signature import Shape
from . import floor, gate, timer
from .occupancy import driver_version
from .pinned import pinned
from .reports import Failure, Host, Probe, Race, Timing
from .turns import alone, join

TRIAL_CALLS, TRIAL_TURNS = 40, 3
HEAT_CALLS, HEAT_TURNS = 20, 3
RACE_CALLS, RACE_TURNS, PLAY_OFF_TURNS = 100, 9, 5
LONG_TRIAL_TURNS, LONG_RACE_TURNS = 1, 5  # where a trial's replay, or a race's one rotation, is over the limit
QUICK_SETS = 30  # the most of a trial or a heat. If these fit in L2, it is emptied before each replay.
REPLAY_LIMIT_US, PLAY_OFF_LIMIT_US, QUICK_LIMIT_US = 2000, 1000, 400  # a replay of slow calls has fewer of them
FALLBACK_SLOWNESS = 4  # roughly, against a tuned kernel
BYTES_PER_US = 3e6  # roughly, and only for choosing the length of a replay
REST = 1.5  # times the compute floor. So the card stays under its power limit.
MOST_KEPT_BYTES = 4 << 30  # of an earlier shape's memory, which another worker may need
CLEAR_LOSS = 1.15  # a candidate this much slower than the best is timed no further
SMALL_US = 10  # of a call, by its bytes or its FLOPs
CLOSE = 1.05  # in a play-off, only a kernel this near to the best is timed chained too


def identify_gpu() -> str | None:
    """The whole card as nvidia-smi knows it, since MIG slices share its clock. This opens no context."""
    if not torch.cuda.is_available():
        return None
    driver, device, identity = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(16)
    driver.cuInit(0)
    driver.cuDeviceGet(ctypes.byref(device), 0)
    driver.cuDeviceGetUuid(identity, device)  # the later version of this function names the slice
    return f"GPU-{uuid.UUID(bytes=identity.raw)}"


def take_turns() -> None:
    """With the other processes of this GPU that do."""

    def drain() -> None:
        """A capture starts on an idle GPU, and launches nothing."""
        if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
            torch.cuda.synchronize()

    join(identify_gpu() or "", drain)


def describe_host() -> Host:
    if not (identity := identify_gpu()):
        raise UserError(
            "this command needs a CUDA GPU, and torch finds none. Run it on the card that you serve with. "
            "`tune --dry-run` and `check --static` need none."
        )
    torch.backends.cuda.matmul.allow_tf32 = False  # the gate's reference is true float32
    gpu = describe_gpu(0)
    if gpu.arch < 80:
        raise UserError(f"{gpu.name} has no bf16 tensor cores. Use a card of compute capability 8.0 or later.")
    driver = {"driver": supported_cuda(), "driver_version": driver_version(identity)}
    return Host(gpu, driver | {"torch": str(torch.__version__)})


class Stage(NamedTuple):
    """All that the trials of one shape share."""

    op: str
    shape: Shape
    question: gate.Question
    sets: list[Tensors]  # at first, no more than the quick ones
    least_us: float  # of the mean call, by its bytes or its FLOPs
    rest_us: float = 0  # for each call
    limit_us: float = REPLAY_LIMIT_US

    @property
    def is_long(self) -> bool:
        return self.least_us * len(self.sets) > REPLAY_LIMIT_US

    def with_whole_rotation(self) -> "Stage":
        self.sets[:] = timer.rotation(problem(self.op), self.shape, self.sets)
        return self

    def replay(
        self, function: Function, calls: int, *, chained: bool = False, sets: Sequence[Tensors] = (), slowness: int = 1
    ) -> timer.Replay:
        """`sets` stand in for the stage's own, one for each. A function with more `slowness` makes fewer calls."""
        rounds = math.ceil(min(calls, self.limit_us / self.least_us) / slowness / len(self.sets))
        return timer.Replay(function, sets or self.sets, rounds, chained=chained)

    def quick_replay(self, function: Function, calls: int) -> timer.Replay:
        if len(self.sets) < QUICK_SETS:
            return self._replace(limit_us=QUICK_LIMIT_US).replay(function, calls)
        return timer.Replay(function, self.sets[: QUICK_SETS + -QUICK_SETS % turns(problem(self.op))], 1)

    def _quick_samples(self, replays: Sequence[timer.Replay], times: int) -> list[list[float]]:
        return timer.interleave(replays, times, self.rest_us, len(self.sets) >= QUICK_SETS)

    def first_times(self, replays: Sequence[timer.Replay]) -> list[float]:
        """Enough to tell a clear loss. Small calls run twice, as the cost of a first run could look like one."""
        return list(map(min, self._quick_samples(replays, 2 if self.least_us < SMALL_US else 1)))

    def quick_times(self, replays: Sequence[timer.Replay], times: int) -> list[float]:
        return list(map(statistics.median, self._quick_samples(replays, times)))

    def timings(self, replays: Sequence[timer.Replay], times: int) -> list[Timing]:
        samples = timer.interleave(replays, min(times, LONG_RACE_TURNS) if self.is_long else times, self.rest_us)
        return [Timing(statistics.median(times), timer.spread(times)) for times in samples]


_staged: list[Stage] = []  # the last one


def stage(op: str, shape: Shape) -> Stage:
    if not _staged or (_staged[0].op, _staged[0].shape) != (op, shape):
        _staged.clear()  # so that two shapes never need memory at once
        if torch.cuda.memory_reserved() > MOST_KEPT_BYTES:
            torch.cuda.empty_cache()
        case = problem(op)
        question, sets = gate.pose(case, shape, "cuda"), timer.rotation(case, shape, most=QUICK_SETS)
        reading_us = statistics.mean(case.streamed(shape, tensors).nbytes for tensors in sets) / BYTES_PER_US
        computing_us = floor.compute_floor_us(operation(op).flops(shape))
        _staged.append(Stage(op, shape, question, sets, max(reading_us, computing_us), REST * computing_us))
    return _staged[0]


def prepare(op: str, shape: Shape) -> bool:
    """Makes the shape's inputs and answer once, so that lack of memory is never blamed on a kernel."""
    try:
        stage(op, shape)
    except torch.OutOfMemoryError:
        return False
    return True


def _served(op: str, kernel: Path) -> Function:
    return problem(op).as_served(pinned(op, kernel))


def verify(op: str, probes: Sequence[Probe]) -> float | Failure:
    """The error on the first probe, if all pass. A lone probe gets the stage's inputs, and several get fresh ones."""
    errors = []
    question = stage(op, probes[0].shape).question if len(probes) == 1 else None
    for kernel, shape, gaps in probes:
        try:
            function = pinned(op, kernel, dirty_scratch=True)
            errors.append(gate.verify(problem(op), function, shape, "cuda", gaps=gaps, question=question))
        except gate.Wrong as wrong:
            return Failure(f"wrong: {wrong}" if len(probes) == 1 else f"wrong at {dict(shape)}: {wrong}")
    return errors[0]


def trial(op: str, shape: Shape, kernel: Path, best_us: float) -> float | Failure:
    """The gate, then a quick time. The further behind a kernel is, the less often it runs."""
    if isinstance(verdict := verify(op, [Probe(kernel, shape)]), Failure):
        return verdict
    here, function = stage(op, shape), _served(op, kernel)

    def least_us() -> float:
        """No kind of set takes longer than all kinds together, so this is a bound from below."""
        return timer.glance(function, here.sets[0]) / turns(problem(op))

    if least_us() > (hopeless_us := max(REPLAY_LIMIT_US, 2 * best_us)):
        with alone():  # another worker may have held it up
            if (undisturbed_us := least_us()) > hopeless_us:
                return undisturbed_us
    replay = here.quick_replay(function, TRIAL_CALLS)
    with alone():
        [first] = here.first_times([replay])
        if first > CLEAR_LOSS * best_us:
            return first
        times = LONG_TRIAL_TURNS if first * replay.calls > REPLAY_LIMIT_US else TRIAL_TURNS
        return here.quick_times([replay], times)[0]


def heat(op: str, shape: Shape, kernels: Sequence[Path]) -> list[float | Failure]:
    """The gate, and a short race of those that pass."""
    verdicts, here = {kernel: verify(op, [Probe(kernel, shape)]) for kernel in kernels}, stage(op, shape)
    passed = [kernel for kernel in kernels if not isinstance(verdicts[kernel], Failure)]
    replays = {kernel: here.quick_replay(_served(op, kernel), HEAT_CALLS) for kernel in passed}
    with alone():
        times = dict(zip(passed, here.first_times([*replays.values()]), strict=True))
        close = [kernel for kernel in passed if times[kernel] <= CLEAR_LOSS * min(times.values())]
        times |= zip(close, here.quick_times([replays[kernel] for kernel in close], HEAT_TURNS), strict=True)
    return [times.get(kernel, verdicts[kernel]) for kernel in kernels]


def race(op: str, shape: Shape, kernels: Sequence[Path], reader: Path, baseline: Path | None = None) -> Race:
    """Overlap with the call before gains a microsecond, so long calls are not timed chained."""
    here = stage(op, shape).with_whole_rotation()._replace(limit_us=PLAY_OFF_LIMIT_US)
    functions = [_served(op, kernel) for kernel in kernels]
    serial = race_replays(here, [here.replay(one, RACE_CALLS) for one in functions], reader, baseline, PLAY_OFF_TURNS)
    timings = list(serial.kernels)

    def may_win(timing: Timing) -> bool:
        return timing.time_us <= CLOSE * min(other.slower_us for other in timings) and not here.is_long

    while close := [i for i, timing in enumerate(timings) if timing.chained_us is None and may_win(timing)]:
        replays = [here.replay(functions[i], RACE_CALLS, chained=True) for i in close]
        for i, chained in zip(close, here.timings(replays, PLAY_OFF_TURNS), strict=True):
            timings[i] = timings[i]._replace(chained_us=chained.time_us)
    return serial._replace(kernels=timings)


def race_replays(here: Stage, replays: Sequence[timer.Replay], reader: Path, baseline: Path | None, times: int) -> Race:
    """Beside the baseline and the floor. `baseline` is the kernel that stands in for a library."""
    case = problem(here.op)
    sources = [{"source": case.streamed(here.shape, tensors)} for tensors in here.sets]
    yardsticks = (
        here.replay(_served(here.op, baseline), RACE_CALLS, slowness=FALLBACK_SLOWNESS)
        if baseline
        else here.replay(case.baseline, RACE_CALLS),
        here.replay(floor.reader(reader), RACE_CALLS, sets=sources),
    )
    *kernels, library, read = here.timings([*replays, *yardsticks], times)
    return Race(kernels, library, max(read.time_us, floor.compute_floor_us(operation(here.op).flops(here.shape))))
