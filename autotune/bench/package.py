"""The part of `tilefit bench` that runs in the GPU process."""

import functools
import math
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import torch

from ..emit.cached import import_package
from ..measure import gate, on_gpu, timer
from ..measure.pinned import pinned
from ..measure.reports import Failure
from ..ops.problem import Function, problem
from ..runtime.signature import Shape
from . import Benchmark, PeerResult
from .peers import PeerCall, peers_for
from .rivals import enter, error_of

BURSTS, BURST_CALLS = 9, 20  # too few to fill the launch queue
LONG_US = 100


def host_us(calls: Sequence[Callable[[], object]], gpu_us: float = 0) -> list[float]:
    """The host's time for each call: the best of several bursts, taken in turn. A long call has short bursts."""
    count = math.ceil(BURST_CALLS / max(gpu_us / LONG_US, 1))

    def burst(call: Callable[[], object]) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            call()
        return (time.perf_counter() - start) * 1e6 / count

    return [min(times) for times in zip(*([burst(call) for call in calls] for _ in range(BURSTS)), strict=True)]


def _enter_peers(
    stage: on_gpu.Stage, ours: Function, names: Collection[str]
) -> list[tuple[PeerResult, list[PeerCall]]]:
    """Errors are taken on the first timed set, because peers need not survive the gate's poison."""
    case, first = problem(stage.op), stage.sets[0]
    main = next(iter(case.outputs(stage.shape, "cuda")))
    answer = case.expected(first)[main]
    ours(**first)
    our_error = error_of(first[main], answer)
    entries = (enter(peer, stage.sets, answer) for peer in peers_for(stage.op) if peer.name in names)
    return [(result._replace(our_error=our_error), calls) for result, calls in entries]


def _replay(stage: on_gpu.Stage, calls: Sequence[PeerCall], chained: bool) -> timer.Replay:
    return stage.replay(
        lambda call: call(), on_gpu.RACE_CALLS, chained=chained, sets=[{"call": call} for call in calls]
    )


def benchmark(
    op: str, shape: Shape, package: Path, reader: Path, baseline: Path | None = None, peers: Collection[str] = ()
) -> Benchmark | Failure:
    """`baseline` is the kernel that stands in for a library, and `peers` names those to race."""
    case, function, stage = problem(op), getattr(import_package(package), op), on_gpu.stage(op, shape)
    try:
        error = gate.verify(case, function, shape, "cuda", question=stage.question)
    except gate.Wrong as wrong:
        return Failure(f"wrong: {wrong}")
    served, stage = case.as_served(function), stage.with_whole_rotation()
    entries = _enter_peers(stage, served, peers) if peers else []
    rivals = [_replay(stage, calls, chained) for _, calls in entries if calls for chained in (False, True)]
    own = [stage.replay(served, on_gpu.RACE_CALLS, chained=chained) for chained in (False, True)]
    race = on_gpu.race_replays(stage, [*own, *rivals], reader, baseline, on_gpu.RACE_TURNS)
    serial, overlapped, *others = race.kernels
    ours, times = serial._replace(chained_us=overlapped.time_us), (round(timing.time_us, 3) for timing in others)
    results = [one._replace(time_us=next(times), chained_us=next(times)) if calls else one for one, calls in entries]
    inputs = {name: stage.sets[0][name] for name in stage.sets[0].keys() - case.outputs(shape, "cuda").keys()}
    eager = functools.partial(pinned(op, baseline), **inputs) if baseline else case.eager_baseline(**inputs)
    hosts = host_us([functools.partial(function, **inputs), eager], race.baseline.time_us)
    return Benchmark(race._replace(kernels=[ours]), error, hosts[0], hosts[1], results)
