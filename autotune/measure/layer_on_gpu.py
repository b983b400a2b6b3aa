"""Times the whole layer, in the GPU process. The weights stay from one call to the next."""

import functools
import gc
import itertools
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..ops import operation
from ..ops.layer_step import OPERATION
from ..ops.layer_step.steps import deployment_of
from ..ops.mla_decode.lengths import TURNS, timed_lengths
from ..ops.problem import Function
from ..ops.typical_lengths import LENGTHS
from ..paths import cache_folder
from ..runtime.dispatch import Dispatcher
from ..runtime.launcher import describe_gpu
from ..runtime.layer.kernels import Kernels
from ..runtime.layer.module import Layer
from ..runtime.layer.rows import DecodeRow, LayerCatalog, LayerRows
from ..runtime.selection import Catalog
from ..runtime.signature import Shape, describe
from ..workloads.layer import LayerCall
from . import floor, gate, layer_check, layer_problem, on_gpu, sparse_floor, timer
from .reports import Failure, LayerRace, Race, Timing

DEVICE = "cuda"
CALLS = 24  # in a replay. An eager call costs the host several times what it costs the GPU.
TIMES = 5  # that a replay runs, in company and for the floor
EXPERTS, EXPERT_BYTES = 4, 64 << 20  # one of them is read between two layers

Answer = TypeVar("Answer")


class _Model(NamedTuple):
    weights: dict[str, Tensor]
    layers: list[Any]  # equal, but each with its own memory


_kept: dict[tuple[type, str], _Model] = {}  # the last one


def _dense_cost(call: LayerCall, turns: Sequence[Sequence[int]], weights: dict[str, Tensor]) -> tuple[float, float]:
    """The bytes that a call touches, and roughly the least time that it takes."""
    cached = statistics.mean(layer_problem.input_bytes(call, sum(turn)) for turn in turns)
    touched = cached + sum(weight.nbytes for weight in weights.values())
    flops = call.batch * call.q_len * sum(weight.numel() for weight in weights.values())  # at e4m3's rate
    return touched, max(touched / on_gpu.BYTES_PER_US, floor.compute_floor_us(flops))


def _sparse_cost(call: LayerCall, turns: Sequence[Sequence[int]]) -> tuple[float, float]:
    """The same. Rows that are not picked push nothing out of L2."""
    works = [sparse_floor.phases(call, turn) for turn in turns]
    least_us = statistics.mean(sparse_floor.floor_us(work, on_gpu.BYTES_PER_US) for work in works)
    return statistics.mean(map(sparse_floor.traffic, works)), least_us


class Stage:
    """Layers and inputs that push each other out of L2."""

    def __init__(self, call: LayerCall, kind: type[Layer], lengths: Sequence[Sequence[int]] = ()) -> None:
        """With `lengths`, the timed sets take those in turn, and the call's length is only their bound."""
        if (key := (kind, call.weights_key)) not in _kept:
            _kept.clear()
            _kept[key] = _Model(layer_problem.checkpoint(call.deployment, DEVICE), [])
        self.call, (self.weights, layers) = call, _kept[key]
        turns = lengths or [[call.kv_len] * call.batch]
        touched, self.least_us = _sparse_cost(call, turns) if call.is_sparse else _dense_cost(call, turns, self.weights)
        cold = min(timer.L2_MULTIPLE * torch.cuda.get_device_properties().L2_cache_size / touched, timer.MAX_SETS)
        count = len(turns) * math.ceil(cold / len(turns))
        while len(layers) < count:  # the weights must leave L2 too, so each set has a layer of its own
            layers.append(kind.from_state_dict(layer_problem.config(call.deployment), self.weights))
        self.sets = [
            {"layer": layers[i], **layer_problem.inputs(call, DEVICE, turns[i % len(turns)])} for i in range(count)
        ]
        self._sanity_check = layer_check.sanity_check(call, self.weights, self.sets[-1])
        self.rounds = math.ceil(min(CALLS, on_gpu.REPLAY_LIMIT_US / self.least_us) / count)

    def error(self, function: Function) -> float:
        """Raises Wrong."""
        return self._sanity_check(function)

    def read_us(self, reader: Path, traffic: int) -> float:
        """The time of only reading as many bytes, which are as cold as a set is."""
        sources = [{"source": torch.zeros(traffic, dtype=torch.uint8, device=DEVICE)} for _ in self.sets]
        [reads] = timer.interleave([timer.Replay(floor.reader(reader), sources, CALLS // len(sources) + 1)], TIMES)
        return statistics.median(reads)

    def timings(self, functions: Sequence[Function], *, is_decode: bool = False) -> list[Timing]:
        """Each takes a set's layer and inputs. Only a decode step is short enough for chaining to matter."""
        is_decode |= self.call.q_len == 1
        is_long = self.least_us * len(self.sets) > on_gpu.REPLAY_LIMIT_US
        replays = [
            timer.Replay(function, self.sets, self.rounds, chained=chained, own_pool=not is_decode)
            for chained in (False, True)[: 1 + is_decode]
            for function in functions
        ]
        # Attention and 16-bit weights are more work than `least_us` counts, so prefill's rest follows a first time.
        rest_us = 0 if is_decode else timer.interleave(replays[:1], 1)[0][0]
        samples = timer.interleave(replays, on_gpu.LONG_RACE_TURNS if is_long else on_gpu.RACE_TURNS, rest_us)
        serial, chained = samples[: len(functions)], [*map(statistics.median, samples[len(functions) :])]
        overlapped: Sequence[float | None] = chained or [None] * len(functions)
        return [Timing(statistics.median(s), timer.spread(s), c) for s, c in zip(serial, overlapped, strict=True)]

    def timings_in_company(self, functions: Sequence[Function], read: Function) -> list[Timing]:
        """As in a model: each call is followed by a kernel that stands for the experts, whose own time is taken off.

        That also takes off the cost of a replay, so these are half as long.
        """
        experts = itertools.cycle(torch.zeros(EXPERTS, EXPERT_BYTES, dtype=torch.uint8, device=DEVICE))

        def block(attention: Function | None, **tensors: Any) -> object:
            out = attention and attention(**tensors)
            read(source=next(experts))
            return out

        blocks = (functools.partial(block, attention) for attention in (None, *functions))
        replays = [timer.Replay(one, self.sets, math.ceil(self.rounds / 2), chained=True) for one in blocks]
        alone, *samples = timer.interleave(replays, TIMES)
        return [Timing(statistics.median(times) - statistics.median(alone), timer.spread(times)) for times in samples]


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


def one_row(shape: Shape, folders: Mapping[str, Path]) -> LayerCatalog:
    """A table whose only row names those kernels."""
    row = DecodeRow(**OPERATION.sizes(shape), kernels={step: str(folder) for step, folder in folders.items()})
    return {describe_gpu(0): [LayerRows(OPERATION.key(shape), [row])]}


def _call_on(kernels: Any, form: str, layer: Any, **tensors: Any) -> object:
    """The functions of a race share their layers, and so their weights."""
    layer.kernels = kernels
    return layer(**tensors, form=form)


@functools.lru_cache(1)
def _stage(reader: Path, *entries: tuple[str, Any]) -> tuple[Stage, float]:
    """With its floor."""
    shape = dict(entries)
    call = LayerCall(describe(OPERATION.key(shape)), deployment_of(shape), **OPERATION.sizes(shape))
    turns = [tuple(timed_lengths(shape, turn)) for turn in range(TURNS)]
    stage = Stage(call, Layer, turns if LENGTHS in shape else list(dict.fromkeys(turns)))
    return stage, max(stage.read_us(reader, OPERATION.traffic(shape)), floor.compute_floor_us(OPERATION.flops(shape)))


def race(
    shape: Shape,
    reader: Path,
    catalogs: Mapping[str, Catalog],
    field: Sequence[Mapping[str, Path]],
    baseline: str,
    in_company: bool = False,
) -> LayerRace | Failure | None:
    """The absorbed form on the kernels of each of `field`, beside the unfused layer in the form `baseline`."""
    dispatchers = {name: Dispatcher(operation(name).signature, one, cache_folder()) for name, one in catalogs.items()}
    functions = [
        functools.partial(_call_on, Kernels(dispatchers, one_row(shape, folders)), form)
        for folders, form in (*((folders, "absorbed") for folders in field), ({}, baseline))
    ]

    def measure() -> LayerRace:
        stage, floor_us = _stage(reader, *shape.items())
        errors = [stage.error(function) for function in functions]
        if in_company:
            *kernels, usual = stage.timings_in_company(functions, floor.reader(reader))
        else:
            *kernels, usual = stage.timings(functions, is_decode=baseline == "absorbed")
        return LayerRace(Race(kernels, usual, floor_us), errors[:-1])

    return guarded(measure)
