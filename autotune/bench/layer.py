"""The part of `tilefit bench layer` that runs in the GPU process."""

from pathlib import Path

import torch

from ..emit.cached import import_package
from ..measure.layer_on_gpu import Stage, as_emitted, guarded
from ..measure.layer_problem import input_bytes
from ..measure.reports import Failure
from ..workloads.layer import LayerCall
from . import LayerTime


def time_layer(call: LayerCall, package: Path) -> LayerTime | Failure | None:
    """None if the call does not fit in memory."""

    def measure() -> LayerTime:
        stage = Stage(call, import_package(package).MLALayer)
        error, [(time_us, spread_us, chained_us)] = stage.error(as_emitted), stage.timings([as_emitted])
        return LayerTime(round(time_us, 3), round(spread_us, 3), error, chained_us and round(chained_us, 3))

    if input_bytes(call, call.batch * call.kv_len) > torch.cuda.get_device_properties().total_memory:
        return None
    torch.cuda.empty_cache()  # with the last call's graph
    return guarded(measure)
