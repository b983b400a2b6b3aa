"""The part of `tilefit bench layer` that runs in the GPU process."""

import statistics
from pathlib import Path

import torch

from ..emit.cached import import_package
from ..measure import sparse_floor, timer
from ..measure.layer_on_gpu import TIMES, Stage, as_emitted, guarded
from ..measure.layer_problem import input_bytes
from ..measure.reports import Failure
from ..workloads.layer import LayerCall
from . import LayerTime
from .sparse_baseline import sparse_baseline

MOST_RACED_US = 50_000  # of the layer. Beyond it, the baseline could use up the time limit.


def _floor_us(stage: Stage, reader: Path) -> float:
    work = sparse_floor.phases(stage.call, [stage.call.kv_len] * stage.call.batch)
    traffic = sparse_floor.traffic(work)
    return sparse_floor.floor_us(work, traffic / stage.read_us(reader, traffic))


def _baseline_us(stage: Stage) -> float:
    """It runs after the layer, so that its heat does not slow that. Raises Wrong."""
    stage.error(baseline := sparse_baseline(stage.call, stage.weights))
    [times] = timer.interleave([timer.Replay(baseline, stage.sets, 1, own_pool=True)], TIMES)
    return statistics.median(times)


def time_layer(call: LayerCall, package: Path, reader: Path) -> LayerTime | Failure | None:
    """None if the call does not fit in memory."""

    def measure() -> LayerTime | Failure:
        stage = Stage(call, import_package(package).MLALayer)
        error, [(time_us, spread_us, chained_us)] = stage.error(as_emitted), stage.timings([as_emitted])
        own = LayerTime(time_us, spread_us, error, chained_us)
        if not call.is_sparse:
            return own
        floor_us = _floor_us(stage, reader)
        baseline_us = guarded(lambda: _baseline_us(stage)) if time_us <= MOST_RACED_US else None
        if isinstance(baseline_us, Failure):
            return Failure(f"the baseline in torch is {baseline_us.reason}")
        return own._replace(floor_us=floor_us, baseline_us=baseline_us)

    if input_bytes(call, call.batch * call.kv_len) > torch.cuda.get_device_properties().total_memory:
        return None
    torch.cuda.empty_cache()  # with the last call's graph
    return guarded(measure)
