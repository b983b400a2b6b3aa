"""The part of an operation that needs no torch. Its tensors and reference are in its `problem` module."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ..errors import UserError, choices
from ..runtime.signature import Shape, Signature
from ..workloads.models import Deployment

MAX_SIZE = 2**31 - 1


@dataclass(frozen=True)
class Operation:
    signature: Signature
    keys_for: Callable[[Deployment], list[Shape]]  # the exact keys that a deployment calls
    points: Callable[[bool, int | None], list[Shape]]  # (quick, most decode tokens) -> the axis values to tune
    forms: Sequence[Shape]  # the values that the compiled keys can take; the first is the default
    flops: Callable[[Shape], int]
    baseline: str  # its name in reports
    edge_step: int | None = None  # with one axis: how finely to measure the edges between rows

    @property
    def name(self) -> str:
        return self.signature.name

    def key(self, shape: Shape) -> Shape:
        return {name: shape[name] for name in self.signature.keys}

    def sizes(self, shape: Shape) -> dict[str, int]:
        return {name: shape[name] for name in self.signature.axes}

    def form(self, shape: Shape) -> Shape:
        return {name: shape[name] for name in self.signature.compiled}

    def heirs(self, shape: Shape) -> list[Shape]:
        """The same shape in every other form. They inherit its config unless they are tuned themselves."""
        return [{**shape, **form} for form in self.forms if form != self.form(shape)]

    def order(self, shape: Shape) -> tuple[int | str, ...]:
        """Sorts shapes by key, then along the axes."""
        return tuple(shape[name] for name in (*self.signature.keys, *self.signature.axes))

    def checked_shape(self, given: Mapping[str, int | str], place: str, *, needs_axes: bool = True) -> Shape:
        """A user's shape, with the default form filled in."""
        names = (*self.signature.axes, *self.signature.keys)
        shape = {**self.forms[0], **given}
        for name, value in shape.items():
            if name not in names:
                raise UserError(f"{place}: {self.name} has no size named {name!r}. {choices(name, names)}")
            if name in self.signature.compiled:
                allowed = {form[name] for form in self.forms}
                if value not in allowed:
                    raise UserError(f"{place}: {name} cannot be {value!r}. {choices(value, map(str, allowed))}")
            elif not (isinstance(value, int) and 0 < value <= MAX_SIZE):
                raise UserError(f"{place}: {name} is {value!r}. Give a whole number from 1 to {MAX_SIZE}.")
        if missing := [name for name in (names if needs_axes else self.signature.keys) if name not in shape]:
            raise UserError(f"{place}: the shape lacks {' and '.join(missing)}. Give {', '.join(names)}.")
        return {name: shape[name] for name in names if name in shape}
