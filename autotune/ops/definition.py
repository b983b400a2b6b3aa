"""The part of an operation that needs no torch. Its tensors and reference are in its `problem` module."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import UserError, choices
from ..runtime.signature import Shape, Signature, describe
from ..workloads.models import Deployment
from .typical_lengths import LENGTHS, checked_lengths

MAX_SIZE = 2**31 - 1


class Use(IntEnum):
    """What an operation is for. A --shape that fits several, with none of them named, goes to those that come first."""

    DECODE = 0
    SPARSE = 1  # DeepSeek's sparse attention
    QWEN = 2
    PREFILL = 3
    FP8_WEIGHTS = 4
    LAYER = 5  # the whole layer, whose rows choose among the kernels of the others
    OWN = 6  # a user's

    def unused_by(self, deployment: Deployment) -> str | None:
        """Why that deployment never calls such an operation, whatever its sizes."""
        model = deployment.model
        if self is Use.OWN:
            return "takes its sizes from --shape or --workload, and none from a model"
        if model.is_mla == (self is Use.QWEN):
            return f"is for {'Qwen' if model.is_mla else 'MLA'} models, and that is not one"
        if self is Use.SPARSE and not model.index_topk:
            return "is for sparse attention, and that model has no index_topk"
        if self is Use.LAYER and model.index_topk:
            return "is for dense models, and that one has index_topk"
        if self is Use.FP8_WEIGHTS and not deployment.fp8_weights:
            return "is for block-fp8 weights, and that model has none"
        return None


class Scope(NamedTuple):
    """How much of an operation's grid to tune."""

    quick: bool = False
    max_batch: int | None = None
    max_len: int | None = None
    q_len: int = 1  # tokens that each sequence of a batch adds in one step

    @property
    def most_tokens(self) -> int | None:
        return self.max_batch and self.max_batch * self.q_len


def up_to(usual: Sequence[int], most: int | None) -> list[int]:
    """Those that a size up to `most` rounds up to, and the top."""
    last = next((value for value in usual if most and value >= most), usual[-1])
    return [value for value in usual if value <= last or value == usual[-1]]


class OwnFile(NamedTuple):
    """The declaration of a user's operation. Other processes get this text, so an edit never changes a running job."""

    space: Path  # the file that names it
    path: str
    text: str


@dataclass(frozen=True)
class Operation:
    """One that is not tuned needs only `signature`, which is its declaration."""

    signature: Signature
    # What a deployment fixes of the shapes that it calls: every key, and sizes such as its heads.
    keys_for: Callable[[Deployment], list[Shape]] = lambda deployment: []
    # Keys that a deployment calls too, but that are tuned only when asked for. `emit --model` keeps their rows.
    further_keys: Callable[[Deployment], list[Shape]] = lambda deployment: []
    flops: Callable[[Shape], int] = lambda shape: 0  # of the mean timed call
    traffic: Callable[[Shape], int] = lambda shape: 0  # the bytes of its large tensors, each moved once
    baseline: str = "fallback"  # its name in reports
    # (every key and some sizes, scope) -> the sizes to tune. What a deployment or a user fixes replaces theirs.
    # It keeps the top of each axis that is not fixed, whatever the scope, because larger calls clamp to it.
    grid: Callable[[Shape, Scope], list[Shape]] = lambda fixed, scope: [{}]
    # (a shape, a value for every axis) -> a shape with the same key that has exactly those values.
    at_axes: Callable[[Shape, Mapping[str, int]], Shape] = lambda shape, values: {**shape, **values}
    family: Callable[[Shape], Hashable] = lambda form: None  # forms of one family inherit each other's configs
    inherits_from_all: Callable[[Shape], bool] = lambda form: False  # whether any family's configs suit that form
    implied: Callable[[Shape], Shape] = lambda given: {}  # defaults that follow from the sizes that were given
    # Other shapes that a row's cubin serves, such as other page sizes. A winner passes the gate on those that it takes.
    also_serves: Callable[[Shape], list[Shape]] = lambda shape: []
    has_library: bool = True  # False where no library does the job: the first fallback that fits is then the baseline
    use: Use = Use.DECODE
    any_length_from: int | None = None  # the least kv_len that says nothing about the lengths. Shapes may have LENGTHS.
    full_without_lengths: bool = False  # whether a shape with no LENGTHS is timed on full sequences even from there on
    flaw: Callable[[Shape], str | None] = lambda shape: None  # why a user's sizes do not go together, and the fix
    file: OwnFile | None = None  # of a user's, like the next
    tuning: Mapping[str, Any] = field(default_factory=dict, compare=False)

    @property
    def name(self) -> str:
        return self.signature.name

    @property
    def forms(self) -> Sequence[Shape]:
        return self.signature.forms

    @property
    def defaults(self) -> Mapping[str, int]:
        return self.signature.defaults

    @property
    def entries(self) -> tuple[str, ...]:
        """All that a shape may have."""
        return (*self.signature.names, *([LENGTHS] if self.any_length_from else []))

    def is_whole(self, shape: Shape) -> bool:
        return shape.keys() >= set(self.signature.names)

    def takes_any_length(self, shape: Shape) -> bool:
        return self.any_length_from is not None and shape["kv_len"] >= self.any_length_from

    def is_timed_on_any_length(self, shape: Shape) -> bool:
        return self.takes_any_length(shape) and (LENGTHS in shape or not self.full_without_lengths)

    def key(self, shape: Shape) -> Shape:
        return {name: shape[name] for name in self.signature.keys}

    def sizes(self, shape: Shape) -> dict[str, int]:
        """Its place on each axis."""
        values = self.signature.dense_call(**shape)._asdict() if self.signature.sizes else shape
        return {name: values[name] for name in self.signature.axes}

    def form(self, shape: Shape) -> Shape:
        return {name: shape[name] for name in self.signature.compiled}

    def facts(self, shape: Shape) -> Mapping[str, int]:
        return self.signature.form_facts(self.form(shape))

    def heirs(self, shape: Shape, *, beyond_its_family: bool = True) -> list[Shape]:
        """The same shape in the other forms that inherit its config, unless they are tuned themselves."""
        own = self.form(shape)
        kin = [form for form in self.forms if self.family(form) == self.family(own)]
        kin += [form for form in self.forms if beyond_its_family and self.inherits_from_all(form) and form not in kin]
        return [{**shape, **form} for form in kin if form != own]

    def order(self, shape: Shape) -> tuple[int | str, ...]:
        """Sorts shapes by key, then along the axes. Shapes that are equal in this are one row."""
        return (*self.key(shape).values(), *self.sizes(shape).values())

    def usual_shapes(self, fixed: Shape, scope: Scope) -> list[Shape]:
        """The shapes of the grid that agree with `fixed`, in order and one for each row."""
        return self.distinct([{**point, **fixed} for point in self.grid(fixed, scope)])

    def distinct(self, shapes: Sequence[Shape]) -> list[Shape]:
        """In order, and the first of those that would be one row."""
        rows = {self.order(shape): shape for shape in reversed(shapes)}
        return [self._tidy(rows[place]) for place in sorted(rows)]

    def checked_shape(self, given: Mapping[str, int | str], place: str, *, needs_axes: bool = True) -> Shape:
        """A user's shape, with the defaults filled in."""
        names, compiled = self.signature.names, self.signature.compiled
        timed: Shape = {}
        if self.any_length_from and LENGTHS in given:
            timed = {LENGTHS: checked_lengths(str(given[LENGTHS]), f"{place}: {LENGTHS}")}
            given = {name: value for name, value in given.items() if name != LENGTHS}
        for name, value in given.items():
            if name not in names:
                raise UserError(f"{place}: {self.name} has no size named {name!r}. {choices(name, self.entries)}")
            if name in compiled:
                allowed = {form[name] for form in self.forms}
                if value not in allowed:
                    raise UserError(f"{place}: {name} cannot be {value!r}. {choices(value, map(str, allowed))}")
            elif not (isinstance(value, int) and 0 < value <= MAX_SIZE):
                raise UserError(f"{place}: {name} is {value!r}. Give a whole number from 1 to {MAX_SIZE}, in digits.")
        chosen = {name: given[name] for name in compiled if name in given}
        form = next((form for form in self.forms if chosen.items() <= form.items()), None)
        if form is None:
            forms = " or ".join(map(describe, self.forms))
            raise UserError(f"{place}: {self.name} has no kernels for {describe(chosen)}. Give {forms}.")
        shape = {**self.defaults, **self.implied(given), **form, **given}
        if not needs_axes and any(name not in shape for name in names):  # a grid follows, which a default would narrow
            shape = {name: value for name, value in shape.items() if name in given or name in self.signature.keys}
        if missing := [name for name in (names if needs_axes else self.signature.keys) if name not in shape]:
            raise UserError(f"{place}: the shape lacks {' and '.join(missing)}. Give {', '.join(names)}.")
        if flaw := self.flaw(shape):
            raise UserError(f"{place}: {flaw}")
        return self._tidy({**shape, **timed})

    def _tidy(self, shape: Shape) -> Shape:
        return {name: shape[name] for name in self.entries if name in shape}
