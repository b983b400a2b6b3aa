"""What stands behind a public function, whose text `function.py.j2` writes from the declaration."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from .arguments import Out
from .declare import Described, Op
from .dispatch import Dispatcher
from .library import register
from .program import Program
from .replay import Key, OpenCard, Replayer, open_card
from .scalars import checked_size
from .signature import Shape
from .symbols import Bound, Number
from .tensors import DTYPE_NAMES, DTYPES, keep_apart, require_own_memory, require_tensor, view_of


class Function(Replayer):
    """Its methods take an argument for each of the operation's slots."""

    def __init__(self, name: str, dispatchers: Mapping[str, Dispatcher], cards: OpenCard = open_card) -> None:
        super().__init__(name, dispatchers, cards)
        self.op = dispatchers[name].op.front or dispatchers[name].op

    def bind_slots(self, key: Key | None, *arguments: Any) -> Bound:
        """There is no key if an argument is not a tensor."""
        require_tensors(self.op, arguments)
        assert key
        return self.bind(key, arguments[0].device, self.op.promises, functools.partial(self._write, arguments))

    def _write(self, arguments: tuple[Any, ...], program: Program, numbers: Iterator[Number]) -> None:
        op, trace, values, views = self.op, program.trace, dict[str, Any](), {}
        for slot, given in zip(op.slots, arguments, strict=True):
            late = [trace.parameter() for _ in range({"Tensor": 2, "float": 1}.get(slot.kind, 0))]
            label = slot.label or slot.name
            if slot.kind == "bool" or (given is None and slot.optional):
                values[slot.name] = bool(given) if slot.kind == "bool" else None
            elif slot.kind == "float":
                values[slot.name] = program.checked(slot.check, label, *late)
            elif slot.kind == "Tensor":
                require_own_memory(label, given, arguments[0].device)
                values[slot.name] = views[label] = view_of(given, late[0], late[1], numbers)
        values |= {slot.name: next(numbers) for slot in op.slots if slot.kind == "SymInt"}
        c = Described(op, values)
        c.check_inputs()
        c.complete(program.result)
        written = (slot.name for slot in op.slots if slot.written)
        keep_apart(trace, views, {name: getattr(op.arguments[name], "may_be", "").split() for name in written})
        program.run(c)
        program.finish([c[name] for name in op.results])


def require_tensors(op: Op, arguments: tuple[Any, ...]) -> None:
    for slot, given in zip(op.slots, arguments, strict=True):
        if slot.kind == "Tensor":
            require_tensor(slot.name, given, optional=slot.optional)


class Outline(NamedTuple):
    """What `Argument.read` needs of a tensor."""

    shape: Any
    dtype: str


def traceable(op: Op, eager: Callable[..., Any]) -> Callable[..., Any]:
    """For `torch.compile`, which sees the outputs' allocation and then one operator that fills them."""
    op = op.front or op
    marks = (f"({chr(ord('a') + i)}!)" if slot.written else "" for i, slot in enumerate(op.slots))
    parameters = (f"{s.kind}{mark}{'?' * s.optional} {s.name}" for s, mark in zip(op.slots, marks, strict=True))
    operator = register(op.name, f"({', '.join(parameters)})", eager)

    def traced(*arguments: Any) -> Any:
        require_tensors(op, arguments)
        given, c = {slot.name: value for slot, value in zip(op.slots, arguments, strict=True)}, Described(op, {})
        for slot, value in zip(op.slots, arguments, strict=True):
            is_tensor = slot.kind == "Tensor" and value is not None
            c[slot.name] = Outline(value.shape, DTYPE_NAMES.get(value.dtype, "")) if is_tensor else value
            given[slot.name] = value.detach() if is_tensor and not slot.written else value
        c.read_formats()
        for name, argument in op.arguments.items():
            if not isinstance(argument, Out):
                argument.read(c, name)
            elif given[name] is None:
                dtype, shape = argument.layout(c)
                given[name] = arguments[0].new_empty(shape, dtype=DTYPES[dtype])
        operator(*given.values())
        results = tuple(given[name] for name in op.results)
        return results if len(results) > 1 else results[0] if results else None

    return traced


def scratch_bytes(dispatchers: Mapping[str, Dispatcher], name: str, given: Shape) -> int:
    """A dtype may be torch's or its name."""
    if name not in dispatchers:
        raise ValueError(f"op must be one of {', '.join(dispatchers)}, not {name!r}")
    op, shape = dispatchers[name].op, dict(given)
    batch_invariant, forms = shape.pop("batch_invariant", False), (op.front or op).forms
    names = dict.fromkeys((*op.names, *forms[0]))
    for key, value in shape.items():
        words = [*dict.fromkeys(form[key] for form in forms if isinstance(form.get(key), str))]
        if key not in names:
            raise TypeError(f"{name} has no size named {key}. It takes {', '.join(names)}.")
        shape[key] = DTYPE_NAMES.get(value, value) if words else checked_size(key, value)
        if words and shape[key] not in words:
            raise ValueError(f"{key} must be {' or '.join(words)}, not {value!r}")
    if op.scratch:
        return op.scratch(dispatchers, {**shape, "batch_invariant": batch_invariant})
    return dispatchers[name].scratch_bytes(shape, batch_invariant)
