"""Times the package's MLALayer, in the GPU process. The weights stay from one call to the next."""

import gc
import math
import statistics
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..emit.cached import import_package
from ..measure import floor, gate, rig, timer
from ..measure.reports import Failure
from ..ops.problem import Function
from ..workloads.layer import LayerCall
from . import LayerTime, layer_problem

DEVICE = "cuda"


class _Model(NamedTuple):
    weights: dict[str, Tensor]
    layers: list[Function]  # equal, but each with its own memory


_kept: dict[str, _Model] = {}  # the last one


def time_layer(call: LayerCall, package: Path) -> LayerTime | Failure | None:
    """None if the call does not fit in memory."""
    if layer_problem.input_bytes(call) > torch.cuda.get_device_properties().total_memory:
        return None
    torch.cuda.empty_cache()  # with the last call's graph
    try:
        return _time(call, import_package(package))
    except gate.Wrong as wrong:
        return Failure(f"wrong: {wrong}")
    except torch.OutOfMemoryError:
        pass
    gc.collect()  # the error's frames may still hold tensors
    return None


def _time(call: LayerCall, package: Any) -> LayerTime:
    if call.weights_key not in _kept:
        _kept.clear()
        _kept[call.weights_key] = _Model(layer_problem.checkpoint(call.deployment, DEVICE), [])
    weights, layers = _kept[call.weights_key]
    weight_bytes = sum(weight.nbytes for weight in weights.values())
    touched = weight_bytes + layer_problem.input_bytes(call)
    # The weights must leave L2 too, so each set has a layer of its own.
    count = min(
        math.ceil(timer.L2_MULTIPLE * torch.cuda.get_device_properties().L2_cache_size / touched), timer.MAX_SETS
    )
    while len(layers) < count:
        layers.append(package.MLALayer.from_state_dict(layer_problem.config(call.deployment), weights))
    inputs = [layer_problem.inputs(call, DEVICE) for _ in range(count)]
    error = layer_problem.sanity_check(call, weights, layers[0], inputs[0])

    flops = call.batch * call.q_len * sum(weight.numel() for weight in weights.values())  # at the rate of e4m3
    least_us = max(touched / rig.BYTES_PER_US, floor.compute_floor_us(flops))
    rounds = math.ceil(min(rig.RACE_CALLS, rig.REPLAY_LIMIT_US / least_us) / count)
    sets = [{"layer": layer, **tensors} for layer, tensors in zip(layers, inputs, strict=False)]
    replay = timer.Replay(lambda layer, **tensors: layer(**tensors), sets, rounds, own_pool=True)
    times = rig.LONG_RACE_TURNS if least_us * count > rig.REPLAY_LIMIT_US else rig.RACE_TURNS
    # Attention and 16-bit weights are more work than `flops` counts, so the rest follows a first time.
    [[first_us]] = timer.interleave([replay], 1)
    [samples] = timer.interleave([replay], times, first_us)
    return LayerTime(round(statistics.median(samples), 3), round(timer.spread(samples), 3), error)
