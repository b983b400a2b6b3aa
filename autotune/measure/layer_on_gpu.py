"""Times a package's MLALayer, in the GPU process. The weights stay from one call to the next."""

import functools
import gc
import importlib
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..emit.cached import import_package
from ..ops.layer_step import OPERATION
from ..ops.layer_step.steps import deployment_of
from ..ops.mla_decode.lengths import TURNS, timed_lengths
from ..ops.problem import Function
from ..runtime.launcher import describe_gpu
from ..runtime.signature import Shape, describe
from ..workloads.layer import LayerCall
from . import floor, gate, layer_problem, on_gpu, timer
from .reports import Failure, LayerRace, Race, Timing

DEVICE = "cuda"
CALLS = 24  # in a replay. An eager call costs the host several times what it costs the GPU.

Answer = TypeVar("Answer")


class _Model(NamedTuple):
    weights: dict[str, Tensor]
    layers: list[Any]  # equal, but each with its own memory


_kept: dict[tuple[str, str], _Model] = {}  # the last one


class Stage:
    """Layers and inputs that push each other out of L2."""

    def __init__(self, call: LayerCall, package: Any, lengths: Sequence[Sequence[int]] = ()) -> None:
        """With `lengths`, the timed sets take those in turn, and the call's length is only their bound."""
        if (key := (package.__name__, call.weights_key)) not in _kept:
            _kept.clear()
            _kept[key] = _Model(layer_problem.checkpoint(call.deployment, DEVICE), [])
        self.call, (self.weights, layers) = call, _kept[key]
        kinds = lengths or [[call.kv_len] * call.batch]
        cached = statistics.mean(layer_problem.input_bytes(call, sum(kind)) for kind in kinds)
        touched = cached + sum(weight.nbytes for weight in self.weights.values())
        cold = min(timer.L2_MULTIPLE * torch.cuda.get_device_properties().L2_cache_size / touched, timer.MAX_SETS)
        count = len(kinds) * math.ceil(cold / len(kinds))
        while len(layers) < count:  # the weights must leave L2 too, so each set has a layer of its own
            layers.append(package.MLALayer.from_state_dict(layer_problem.config(call.deployment), self.weights))
        self.sets = [
            {"layer": layers[i], **layer_problem.inputs(call, DEVICE, kinds[i % len(kinds)])} for i in range(count)
        ]
        flops = call.batch * call.q_len * sum(weight.numel() for weight in self.weights.values())  # at e4m3's rate
        self.least_us = max(touched / on_gpu.BYTES_PER_US, floor.compute_floor_us(flops))

    def error(self, function: Function) -> float:
        """Raises Wrong."""
        tensors = dict(self.sets[-1])
        layer = functools.partial(function, tensors.pop("layer"))
        return layer_problem.sanity_check(self.call, self.weights, layer, tensors)

    def timings(self, functions: Sequence[Function]) -> list[Timing]:
        """Each takes a set's layer and inputs. Only a decode step is short enough for chaining to matter."""
        rounds = math.ceil(min(CALLS, on_gpu.REPLAY_LIMIT_US / self.least_us) / len(self.sets))
        is_decode, is_long = self.call.q_len == 1, self.least_us * len(self.sets) > on_gpu.REPLAY_LIMIT_US
        replays = [
            timer.Replay(function, self.sets, rounds, chained=chained, own_pool=not is_decode)
            for chained in (False, True)[: 1 + is_decode]
            for function in functions
        ]
        # Attention and 16-bit weights are more work than `least_us` counts, so prefill's rest follows a first time.
        rest_us = 0 if is_decode else timer.interleave(replays[:1], 1)[0][0]
        samples = timer.interleave(replays, on_gpu.LONG_RACE_TURNS if is_long else on_gpu.RACE_TURNS, rest_us)
        serial, chained = samples[: len(functions)], [*map(statistics.median, samples[len(functions) :])]
        overlapped: Sequence[float | None] = chained or [None] * len(functions)
        return [Timing(statistics.median(s), timer.spread(s), c) for s, c in zip(serial, overlapped, strict=True)]


def as_emitted(layer: Function, **tensors: Any) -> object:
    return layer(**tensors)


def guarded(measure: Callable[[], Answer]) -> Answer | Failure | None:
    """None if it does not fit in memory."""
    try:
        return measure()
    except gate.Wrong as wrong:
        return Failure(f"wrong: {wrong}")
    except torch.OutOfMemoryError:
        pass
    gc.collect()  # the error's frames may still hold tensors
    return None


def arranged(package: Any, shape: Shape, folders: Mapping[str, Path]) -> Function:
    """The package's own layer, under a table whose one row names those kernels."""
    rows, usual = importlib.import_module(f"{package.__name__}.runtime.layer.rows"), package.MLALayer.kernels
    row = rows.DecodeRow(*OPERATION.sizes(shape).values(), {step: str(folder) for step, folder in folders.items()})
    catalog = {describe_gpu(0): [rows.LayerRows(OPERATION.key(shape), [row])]}
    kernels = usual._replace(table=type(usual.table)(catalog, usual.table.dispatchers))

    def call(layer: Any, **tensors: Any) -> object:
        layer.kernels = kernels
        try:
            return layer(**tensors)
        finally:
            del layer.kernels

    return call


@functools.lru_cache(1)
def _stage(package: Path, reader: Path, *entries: tuple[str, Any]) -> tuple[Stage, float]:
    """With its floor."""
    shape = dict(entries)
    call = LayerCall(
        describe(OPERATION.key(shape)), deployment_of(shape), shape["batch"], shape["q_len"], shape["kv_len"]
    )
    stage = Stage(
        call, import_package(package), list(dict.fromkeys(tuple(timed_lengths(shape, t)) for t in range(TURNS)))
    )
    sources = [{"source": torch.zeros(OPERATION.traffic(shape), dtype=torch.uint8, device=DEVICE)} for _ in stage.sets]
    [reads] = timer.interleave(
        [timer.Replay(floor.reader(reader), sources, CALLS // len(sources) + 1)], on_gpu.TRIAL_TURNS
    )
    return stage, max(statistics.median(reads), floor.compute_floor_us(OPERATION.flops(shape)))


def _race(shape: Shape, package: Path, reader: Path, functions: Sequence[Function]) -> LayerRace:
    """The last of `functions` is the baseline."""
    stage, floor_us = _stage(package, reader, *shape.items())
    errors = [stage.error(function) for function in functions]
    *kernels, baseline = stage.timings(functions)
    return LayerRace(Race(kernels, baseline, floor_us), errors[:-1])


def race_steps(
    shape: Shape, package: Path, reader: Path, arrangements: Sequence[Mapping[str, Path]]
) -> LayerRace | Failure | None:
    """A decode step under each arrangement of kernels. The baseline has none."""
    functions = [arranged(import_package(package), shape, one) for one in (*arrangements, {})]
    return guarded(lambda: _race(shape, package, reader, functions))


def race_forms(shape: Shape, package: Path, reader: Path) -> LayerRace | Failure | None:
    """The absorbed form, with the expanded one as its baseline."""
    functions = [functools.partial(as_emitted, form=form) for form in ("absorbed", "expanded")]
    return guarded(lambda: _race(shape, package, reader, functions))
