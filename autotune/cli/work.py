"""What `tune` or `bench` was asked for: operations, deployments, shapes, and calls of the layer."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import UserError, choices
from ..ops import Operation
from ..ops.definition import MAX_SIZE
from ..runtime.signature import Shape, describe
from ..workloads.layer import LAYER, NAMES, USUAL_SIZES, LayerCall, with_heads
from ..workloads.models import Deployment
from ..workloads.shapes import Request, read_workload
from .options import read_sizes, spelled, tuned_operations
from .output import say
from .shapes import Settings, asked_shapes

_TEXTS = ("model", "weights", "dtype", "kv_dtype")


class Work(NamedTuple):
    """That of one tensor-parallel size, and one value of each other flag."""

    settings: Settings
    ops: list[Operation]
    deployments: list[Deployment]
    shapes: dict[str, list[Shape]]  # by operation
    layers: list[LayerCall]


def asked_work(
    names: Sequence[str] | None,
    models: Sequence[str] | None,
    tps: Sequence[int] | None,
    texts: Sequence[str] | None,
    workloads: Sequence[Path] | None,
    combinations: Sequence[Settings],
    *,
    tuning: bool = False,
) -> list[Work]:
    """Where the layer is named, each --shape is its own. For `tuning`, its rows serve the named operations too."""
    for settings in combinations:  # refuses a typo first
        spelled({name: value for name, value in settings._asdict().items() if value is not None})
    names_layer, others = LAYER in (names or ()), [name for name in names or () if name != LAYER]
    ops = tuned_operations(others, with_shape=bool(texts)) if others or not names_layer else []
    requests = []
    for workload in workloads or ():
        sizes = {op.name: op.signature.names for op in tuned_operations(None)} | {LAYER: NAMES}
        taken = {op.name for op in ops} | ({LAYER} if tuning or names_layer or not names else set())
        if not (own := [request for request in read_workload(workload, sizes, say) if request.op in taken]):
            raise UserError(f"{workload} has no row of {' or '.join(names or ())}. Name no operation, to take its own.")
        requests += own
    if names_layer and (texts or not workloads):
        requests += _named_layers(models or (), texts or ())

    def work(tp: int, settings: Settings) -> Work:
        deployments = [settings.deploy(model, tp) for model in models or ()]
        shapes = asked_shapes(ops, None if names_layer else texts, requests, settings, needs_axes=not tuning)
        deploy = functools.cache(functools.partial(_layer_deployment, tp, tuning))
        calls = (_layer_call(request, settings, deploy) for request in requests if request.op == LAYER)
        return Work(settings, ops, deployments, shapes, distinct_calls(calls))

    return list(itertools.starmap(work, itertools.product(tps or [1], combinations)))


def distinct_calls(calls: Iterable[LayerCall]) -> list[LayerCall]:
    return list({describe(call.shape): call for call in calls}.values())


def _named_layers(models: Sequence[str], texts: Sequence[str]) -> list[Request]:
    if not (models or texts):
        raise UserError(f"the {LAYER} needs a model. Add --model deepseek-v3 --tp 8, or give a --workload.")
    asked = [(dict(read_sizes(text)), f"--shape {text!r}") for text in texts]
    usual = [(dict(sizes), LAYER) for sizes in USUAL_SIZES]
    named: list[dict[str, int | str]] = [{"model": model} for model in models] or [{}]
    return [Request(LAYER, {**model, **sizes}, place) for model in named for sizes, place in asked or usual]


def _layer_deployment(tp: int, tuning: bool, model: str, settings: Settings) -> Deployment:
    deployment = settings.deploy(model, tp)
    if not deployment.model.is_mla:
        raise UserError(f"the {LAYER} is for MLA models, and {model} is not one. Give another, or name its operations.")
    if tuning and deployment.model.index_topk:
        raise UserError(
            f"`tune` takes the {LAYER} as a workload only for dense MLA models, and {model} is sparse. "
            f"Run `tilefit tune --model {model}`, with no {LAYER}."
        )
    return deployment


def _layer_call(request: Request, settings: Settings, deploy: Callable[[str, Settings], Deployment]) -> LayerCall:
    """The flags fill in what the request leaves out."""
    _, given, place = request
    for name, value in given.items():
        if name not in NAMES:
            raise UserError(f"{place}: the {LAYER} has no size named {name!r}. {choices(name, NAMES)}")
        if name not in _TEXTS and not (isinstance(value, int) and 0 < value <= MAX_SIZE):
            raise UserError(f"{place}: {name} is {value!r}. Give a whole number from 1 to {MAX_SIZE}, in digits.")
    if "model" not in given:
        raise UserError(f"{place}: the {LAYER} lacks its model. Give a preset such as deepseek-v3, or a config.json.")
    own: dict[str, Any] = {**spelled(given, place), "model": str(given["model"])}
    settings = settings._replace(**{name: own[name] for name in own if name in Settings._fields})
    try:
        deployment = deploy(own["model"], settings._replace(q_len=None))
    except UserError as error:
        raise UserError(f"{place}: {error}") from None
    q_len = settings.q_len or 1
    if (kv_len := own.get("kv_len", q_len)) < q_len:
        raise UserError(f"{place}: kv_len is {kv_len}, but it counts the new tokens too. Give at least {q_len}.")
    deployment = with_heads(deployment, own.get("heads", deployment.heads))
    return LayerCall(own["model"], deployment, own.get("batch", 1), q_len, kv_len)
