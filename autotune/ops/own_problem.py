"""The Problem of a user's operation. What its TUNING leaves out follows from its declaration and its reference."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..errors import UserError
from ..runtime.arguments import In, Scale, factor_of
from ..runtime.declare import Op
from ..runtime.program import Program, reference_call
from ..runtime.signature import Shape
from ..runtime.symbols import Trace
from ..runtime.tensors import ACTIVATIONS, DTYPES, view_of
from ..runtime.views import View
from .definition import Operation
from .own_mistakes import blamed, refuse, unknown
from .problem import Expected, Function, Tensors


def default_tolerance(value: Tensor, dtype: torch.dtype) -> Tensor:
    """Two roundings of each element, and noise in proportion to the RMS for rounded terms. Integers must be equal."""
    step = max(torch.finfo(dtype).eps, 2**-10) if dtype.is_floating_point else 0
    size = value.nan_to_num(posinf=0, neginf=0).abs()
    return step * size + min(step, 2**-7) * size.square().mean().sqrt()


def _random(view: View, device: str) -> Tensor:
    dtype = DTYPES[view.dtype]
    if dtype.is_floating_point:
        return torch.randn(view.shape, device=device).to(dtype)
    return torch.randint(-127, 128, view.shape, dtype=dtype, device=device)


def _unwritten(view: View, device: Any) -> Tensor:
    dtype = DTYPES[view.dtype]
    return torch.full(view.shape, torch.nan if dtype.is_floating_point else 0, dtype=dtype, device=device)


def _inputs(op: Op, shape: Shape, device: str) -> Tensors:
    c = op.example(shape)
    slots = {name: factor_of(name) if isinstance(one, Scale) else name for name, one in op.arguments.items()}
    values = {name: c[slot] for name, slot in slots.items() if name not in op.results}
    return {name: _random(one, device) if isinstance(one, View) else one for name, one in values.items()}


def _bound(op: Op, function: Any, given: Tensors, *, exact: bool = False) -> tuple[Callable[[], None], Tensors]:
    """A function that is like a reference, ready to call, and its outputs. If `exact`, it sees no 16-bit tensor."""
    views = {name: view_of(one) for name, one in given.items() if isinstance(one, Tensor)}
    c, device = Program(Trace(), {}, None, {}, ()).describe(op, {**given, **views}), given[op.slots[0].name].device
    real = {c[name]: _unwritten(c[name], device) for name in op.results if c[name] and name not in views}
    real |= {view: given[name] for name, view in views.items()}
    real = {view: one.float() if exact and one.dtype in ACTIVATIONS else one for view, one in real.items()}
    call, values = reference_call(c, function)
    values = {name: real[one] if isinstance(one, View) else one for name, one in values.items()}
    return functools.partial(call, **values), {name: (real[c[name]], c[name].dtype) for name in op.results if c[name]}


@functools.cache
def counted_flops(op: Op, shape: tuple[tuple[str, Any], ...]) -> int:
    """Of the reference's matrix products. For one that needs its tensors' values, those up to where it reads them."""
    from torch.utils.flop_counter import FlopCounterMode  # slow to import

    with FlopCounterMode(display=False) as counter, contextlib.suppress(RuntimeError):
        _bound(op, op.reference, _inputs(op, dict(shape), "meta"))[0]()
    return int(counter.get_total_flops())


class OwnProblem:
    def __init__(self, operation: Operation) -> None:
        assert isinstance(operation.signature, Op) and operation.file
        self._op, self._file, self._tuning = operation.signature, operation.file, operation.tuning
        self._blamed = functools.partial(
            blamed, self._file, (UserError, torch.OutOfMemoryError, torch.AcceleratorError)
        )
        # The gate puts gaps between rows, which only a named stride can step over.
        self.KEEP_LAYOUT = [
            name
            for name, one in self._op.arguments.items()
            if isinstance(one, In) and one.stride_names[max(len(one.ranks[0]) - 2, 0) :][:1] in ([], ["_"])
        ]

    def _with_own(self, key: str, usual: Tensors, shape: Shape, device: str) -> Tensors:
        with self._blamed():
            own = self._tuning[key](shape, device) if key in self._tuning else {}
            refuse(self._file, unknown(f"TUNING's {key} gives", own, usual))
            return {**usual, **own}

    def inputs(self, shape: Shape, device: str) -> Tensors:
        return self._with_own("inputs", _inputs(self._op, shape, device), shape, device)

    def timing_inputs(self, shape: Shape, device: str, turn: int) -> Tensors:
        return self._with_own("timing_inputs", self.inputs(shape, device), shape, device)

    def outputs(self, shape: Shape, device: str) -> Tensors:
        c = self._op.example(shape)
        usual = {name: _unwritten(c[name], device) for name in self._op.results if c[name]}
        return self._with_own("outputs", usual, shape, device)

    def expected(self, inputs: Tensors) -> dict[str, Expected]:
        with self._blamed():
            if "expected" in self._tuning:
                return {name: Expected(*answer) for name, answer in self._tuning["expected"](inputs).items()}
            fill, outputs = _bound(self._op, self._op.reference, inputs, exact=True)
            fill()
            return {name: self._answer(name, tensor, DTYPES[dtype]) for name, (tensor, dtype) in outputs.items()}

    def _answer(self, name: str, tensor: Tensor, dtype: torch.dtype) -> Expected:
        value = tensor.float() if tensor.is_floating_point() else tensor.double()
        if value.isnan().any():
            fix = f"Write all of it in place, as with `{name}.copy_(...)`, or give TUNING `inputs` that it can take."
            refuse(self._file, [f"the reference leaves NaN in {name}. {fix}"])
        own = self._tuning["tolerance"](name, value) if "tolerance" in self._tuning else None
        return Expected(value, default_tolerance(value, dtype) if own is None else torch.as_tensor(own).to(value))

    def streamed(self, shape: Shape, inputs: Tensors) -> Tensor:
        read = (one for name, one in inputs.items() if isinstance(one, Tensor) and name not in self._op.results)
        return max(read, key=lambda tensor: tensor.nbytes)

    def baseline(self, **tensors: Tensor) -> None:
        with self._blamed():
            self.eager_baseline(**tensors)()

    def eager_baseline(self, **inputs: Tensor) -> Callable[[], None]:
        return _bound(self._op, self._tuning["baseline"], inputs)[0]

    def as_served(self, function: Function) -> Function:
        return function
