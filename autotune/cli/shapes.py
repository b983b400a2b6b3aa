"""Turns --shape and the rows of a workload into the shapes of each operation."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..errors import UserError
from ..ops import Operation, Use
from ..runtime.formats import PAGE_SIZE
from ..runtime.signature import Shape
from ..workloads.models import Deployment, deploy, kv_dtype_name
from ..workloads.shapes import Request
from .options import Given, parse_shape, read_sizes, spelled, tuned_operations


class Settings(NamedTuple):
    """The flags that fit a deployment. They also fill in what a shape leaves out."""

    dtype: str | None = None
    kv_dtype: str | None = None
    page_size: int | None = None
    q_len: int | None = None
    weights: str | None = None

    @classmethod
    def combinations(cls, *flags: Sequence[Any] | None) -> list["Settings"]:
        """Each flag's values, in the order of the fields."""
        return list(dict.fromkeys(cls(*values) for values in itertools.product(*(flag or [None] for flag in flags))))

    def of(self, op: Operation) -> Given:
        """Prefill has its own lengths, and 16-bit inputs whatever the cache holds."""
        given = spelled({name: value for name, value in self._asdict().items() if value is not None})
        names = ("dtype",) if op.use is Use.PREFILL else op.signature.names
        return {name: value for name, value in given.items() if name in names}

    def deploy(self, model: str, tp: int) -> Deployment:
        plain = deploy(model, tp, self.dtype, self.weights)
        cache = kv_dtype_name(self.kv_dtype or plain.dtype)
        narrow, kind = ("fp8", "an MLA model") if plain.model.is_mla else ("int8", "a Qwen model")
        if cache in ("fp8", "int8") and cache != narrow:
            raise UserError(
                f"{model} is {kind}, which has no {cache} cache. Give --kv-dtype {narrow}, or leave it out."
            )
        if cache not in (narrow, plain.dtype):
            raise UserError(f"--kv-dtype {cache} does not go with {plain.dtype} queries. Add --dtype {cache}.")
        page_size = self.page_size or PAGE_SIZE
        return replace(plain, fp8_cache=cache == "fp8", int8_cache=cache == "int8", page_size=page_size)


def _nearest(ops: Sequence[Operation], given: Given) -> Operation:
    """The one that has most of these names. A name that only one operation has settles a tie."""
    shared = {op.name: given.keys() & set(op.entries) for op in ops}
    owners = Counter(name for names in shared.values() for name in names)
    return max(ops, key=lambda op: (len(shared[op.name]), any(owners[name] == 1 for name in shared[op.name])))


def _fitting(ops: Sequence[Operation], given: Given, settings: Settings, needs_axes: bool) -> list[Operation]:
    """Those that have all of these names, and rather those that need one of them. Or else the nearest, to refuse it.

    Among all operations, only those of the first `Use` that fits.
    """
    fitting = [op for op in ops if given.keys() <= set(op.entries)]
    if len(ops) == len(tuned_operations(None)):
        if (cache := given.get("kv_dtype", settings.kv_dtype)) and kv_dtype_name(str(cache)) == "int8":
            fitting = [op for op in fitting if op.use is Use.QWEN] or fitting
        fitting = [op for op in fitting if op.use == min(one.use for one in fitting)]
    if needs_axes and all(op.use is not Use.DECODE for op in fitting):
        whole = [op for op in fitting if set(op.signature.sizes or op.signature.axes) <= {*given, *op.defaults}]
        fitting = whole or fitting
    needing = [op for op in fitting if given.keys() - {*op.defaults, *op.signature.compiled}]
    return needing or fitting or [_nearest(ops, given)]


def asked_shapes(
    ops: Sequence[Operation],
    texts: Sequence[str] | None,
    requests: Sequence[Request] | None,
    settings: Settings,
    *,
    needs_axes: bool = True,
) -> dict[str, list[Shape]]:
    """By operation. A --shape goes to each of `ops` that its names fit. A workload's rows always need their axes."""
    shapes: dict[str, list[Shape]] = {op.name: [] for op in ops}
    for text in texts or ():
        for op in _fitting(ops, spelled(read_sizes(text), f"--shape {text!r}"), settings, needs_axes):
            shapes[op.name].append(parse_shape(op, text, needs_axes=needs_axes, defaults=settings.of(op)))
    for op in ops:
        own, usual = (request for request in requests or () if request.op == op.name), settings.of(op)
        shapes[op.name] += [op.checked_shape({**usual, **spelled(r.given, r.place)}, r.place) for r in own]
    return shapes
