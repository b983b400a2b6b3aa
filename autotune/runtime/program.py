"""A bound call: a list of launches, in which a run only fills in addresses and scales."""

import importlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from .arena import stacked
from .arguments import REQUIRED, Pair, Scale
from .declare import Described, Op
from .dispatch import Dispatcher, Wishes
from .promises import Promise
from .selection import NotTunedError
from .signature import describe
from .site import Site
from .symbols import Bound, Number, Symbol, Trace, value_of
from .tensors import DTYPES, window
from .views import Memory, View, padded

if TYPE_CHECKING:
    from .launcher import Card

Sites = dict[Site, Callable[..., Bound]]


class Entry(NamedTuple):
    """One thing that a run does. It is written once the temporaries have their places."""

    write: Callable[[], None]
    views: Sequence[View]


class Program:
    """With no `card`, references serve. Only what kernels that check all of `promises` report is read."""

    def __init__(
        self, trace: Trace, dispatchers: Mapping[str, Dispatcher], card: "Card | None", sites: Sites,
        promises: Sequence[Promise],
    ) -> None:  # fmt: skip
        self.trace, self.dispatchers, self.card, self._sites, self._promises = trace, dispatchers, card, sites, promises
        self.wishes = Wishes()  # for the calls that follow
        self.room: Symbol | None = None  # bytes of the caller's, for the temporaries
        self.temporary_bytes: Number = 0  # known once it is finished
        self._entries: list[Entry] = []
        self._scratch: set[Memory] = set()
        self._arena: Symbol | None = None
        self._starts: dict[Memory, Number] = {}
        if card:
            trace.do(card.reports.raise_any)
            self._stream = trace.late(card.current_stream, card.index)

    def checked(self, check: Callable[[str, Any], float], name: str, given: Symbol) -> Symbol:
        """A float that each run checks, whether or not a kernel takes it."""
        self.trace.write("{}", value := self.trace.late(check, name, given))
        return value

    def temporary(self, dtype: str, shape: Sequence[Number]) -> View:
        return View.dense(dtype, shape)

    def result(self, dtype: str, shape: Sequence[Number]) -> View:
        """A tensor of its own, for the caller."""
        view, empty = View.dense(dtype, shape), self.card.empty if self.card else _empty
        view.memory.tensor = self.trace.late(empty, view.shape, view.stride, DTYPES[dtype])
        view.memory.address = self.trace.derive("{}.data_ptr()", [view.memory.tensor])
        return view

    def call(self, name: str, /, **arguments: Any) -> Described:
        """As that operation's function, but on Views."""
        op = self.dispatchers[name].op
        self.run(c := self.describe(op.front or op, arguments))
        return c

    def describe(self, op: Op, arguments: Mapping[str, Any]) -> Described:
        values = {slot.name: None for slot in op.slots} | dict(arguments)
        for name, argument in op.arguments.items():
            given, names = arguments.get(name, argument.default), [slot.name for slot in argument.slots(name)]
            assert given is not REQUIRED, f"{op.name} needs {name}"
            if isinstance(argument, Pair | Scale) and not isinstance(given, View):
                values |= zip(names, given if isinstance(given, tuple) else (None, given), strict=True)
            else:
                values[name] = given
        c = Described(op, values)
        c.check_inputs()
        c.complete(self.temporary)
        return c

    def run(self, c: Described) -> None:
        if c.op.steps:
            c.op.steps(self, c)
        else:
            self.launch(c)

    def launches(self, c: Described) -> bool:
        """Whether a kernel serves that call, and not its reference."""
        return bool(self.card and self.card.runs(c.op.name) and all(c[name] for name in c.op.needs.split()))

    def launch(self, c: Described) -> None:
        op, card = c.op, self.card
        if not (card and self.launches(c)):
            function, values = reference_call(c, op.reference)
            self.host(function, **values)
            return
        scalars, call, views = _scalars(c), _call_of(c), [c[name] for name in op.tensors]
        is_read = op.promises == self._promises
        site = Site(
            self.dispatchers[op.name], card, call._make(None if isinstance(one, Symbol) else one for one in call),
            frozenset(name for name in op.tensors if c[name] is None),
            tuple(card.reports.address(promise) if is_read else card.reports.unread for promise in op.promises),
            self.wishes._replace(batch_invariant="batch_invariant" in op.arguments and c.batch_invariant),
        )  # fmt: skip
        bind = self._sites.get(site) or self._sites.setdefault(site, site.binder())
        bound = self.trace.early(bind, *(one for one in call if isinstance(one, Symbol)))
        scratch, present = self.temporary("int8", [bound[1]]), [view for view in views if view is not None]
        self._scratch.add(scratch.memory)

        def write() -> None:
            addresses = (view.address for view in (scratch, *present))
            self.trace.do(bound[0], bound, self._stream, *addresses, *scalars.values())

        self._entries.append(Entry(write, [scratch, *present]))

    def host(self, function: Callable[..., object], /, *arguments: Any, **keywords: Any) -> None:
        """Calls it in each run, with a tensor for each View."""
        given = [*arguments, *keywords.values()]

        def write() -> None:
            form = ", ".join([*["{}"] * len(arguments), *(f"{name}={{}}" for name in keywords)])
            self.trace.write(f"{{}}({form})", function, *map(self._tensor, given))

        self._entries.append(Entry(write, [value for value in given if isinstance(value, View)]))

    def copy(self, target: View, source: View) -> None:
        self.host(_copy, target, source)

    def fill(self, target: View, value: float) -> None:
        self.host(Tensor.fill_, target, value)

    def select_rows(self, target: View, source: View, rows: View) -> None:
        """A row of -1 gets the first."""
        self.host(_select_rows, target, source, rows)

    def finish(self, results: Sequence[View | None]) -> None:
        self._place_temporaries()
        for entry in self._entries:
            entry.write()
        tensors = tuple(map(self._tensor, results))
        self.trace.write("return {}", tensors if len(tensors) > 1 else tensors[0] if tensors else None)

    def _tensor(self, view: Any) -> Any:
        if not isinstance(view, View):
            return view
        memory = view.memory
        assert not view.cast, "only a kernel takes a cast"
        if memory.tensor is None:
            whole, start = self._arena, self._starts[memory] // view.itemsize
            return self.trace.late(window, whole, DTYPES[view.dtype], view.shape, view.stride, start + view.offset)
        if view is memory.whole:
            return memory.tensor
        return self.trace.late(window, memory.tensor, None, view.shape, view.stride, view.offset)

    def _place_temporaries(self) -> None:
        lives: dict[Memory, range] = {}
        for i, entry in enumerate(self._entries):
            for memory in (view.memory for view in entry.views if view.memory.tensor is None):
                lives[memory] = range(lives[memory].start if memory in lives else i, i + 1)
        self._starts, total = stacked(lives)
        self.temporary_bytes = padded(total)
        allocate, is_scratch = self.card.scratch if self.card else _bytes, self._scratch.issuperset(lives)
        if is_scratch and not isinstance(total, Symbol) and not total:
            base: Number = 0
        elif is_scratch:
            self._arena = self.trace.derive("{1}({0}) if {0} else None", [total, allocate], is_late=True)
            base = self.trace.derive("{1}.data_ptr() if {0} else 0", [total, self._arena])
        else:
            source = (_room_or_new, self.room, allocate) if self.room is not None else (allocate,)
            self._arena = self.trace.late(*source, self.temporary_bytes)
            base = self.trace.derive("{}.data_ptr()", [self._arena])
        for memory, start in self._starts.items():
            memory.address = base + start


def _call_of(c: Described) -> Any:
    """The sizes that a kernel is compiled for get guards."""
    op = c.op
    if (form := {key: c[key] for key in op.compiled}) not in op.forms:
        sizes = [{key: size for key, size in one.items() if not isinstance(size, str)} for one in (form, *op.forms)]
        raise NotTunedError(
            f"{op.name} has GPU kernels for {' and '.join(dict.fromkeys(map(describe, sizes[1:])))}, but this call "
            f"has {describe(sizes[0])}. Pad the tensors with zeros up to one of those."
        )
    return c.call()._replace(**{key: value_of(size) for key, size in form.items()})


def _empty(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


def _bytes(count: int) -> Tensor:
    return torch.empty(count, dtype=torch.uint8, device="cpu")


def _room_or_new(room: Tensor, allocate: Callable[[int], Tensor], count: int) -> Tensor:
    return room if count <= room.numel() else allocate(count)


def _copy(target: Tensor, source: Tensor) -> None:
    """e4m3 goes as bytes, which the caller may keep it as."""
    kind = torch.uint8 if target.itemsize == 1 else target.dtype
    target.detach().view(kind).copy_(source.detach().view(kind))


def _select_rows(target: Tensor, source: Tensor, rows: Tensor) -> None:
    torch.index_select(source, 0, rows.clamp(min=0), out=target)


def _scalars(c: Described) -> dict[str, Any]:
    return {name: c.op.floats[name](c) if c.op.floats else c[name] for name in c.op.scalars}


def reference_call(c: Described, function: Any) -> tuple[Callable[..., None], dict[str, Any]]:
    """A reference, and what it names of the call. One whose only parameter is `call` gets all as its attributes."""
    op, scalars = c.op, _scalars(c)
    if not function:
        raise NotTunedError(f"{op.name} has no reference, so it needs a GPU and a call that is not empty")
    if isinstance(function, str):
        module, name = function.split(".")
        function = getattr(importlib.import_module(f".reference.{module}", __package__), name)
    takes_all = (names := list(inspect.signature(function).parameters)) == ["call"]

    def exactly(**values: Any) -> None:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            function(SimpleNamespace(**values)) if takes_all else function(**values)

    taken = [*op.tensors, *op.scalars, *op.variables] if takes_all else names
    return exactly, {name: scalars[name] if name in scalars else c[name] for name in taken}
