"""An operation's one declaration. Its checks, outputs, dispatch key, operator and function all follow from it.

Nothing here needs torch.
"""

import contextlib
import functools
from collections import namedtuple
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

from .arguments import REQUIRED, Argument, Cache, Flag, In, IndexCache, InOut, Out, Pair, Real, Scale, Size
from .scalars import require_between
from .signature import ACTIVATIONS, CACHED, Shape, Signature, bytes_of, describe
from .symbols import Number, cdiv, least, most
from .views import View

__all__ = [
    "ACTIVATIONS", "CACHED", "Cache", "Described", "Flag", "In", "InOut", "IndexCache", "Op", "Out", "Pair", "Product",
    "Real", "Scale", "Size", "bytes_of", "cdiv", "least", "most",
]  # fmt: skip

Derive = Callable[[Any], Any]  # from a Described


class Product(NamedTuple):
    """For cuBLAS: out[m, n] = x[m, k] @ weight[k, n], for each of `batch`. Strides are in elements."""

    dtype: str
    m: Number
    n: Number
    k: Number
    k_major: bool  # whether the weight's k is the contiguous dimension
    strides: tuple[Number, ...]  # between the rows of x, weight and out
    batch: Number = 1
    batch_strides: tuple[Number, ...] = ()


@dataclass(eq=False)
class Op(Signature):
    _: KW_ONLY
    doc: str = ""
    arguments: Mapping[str, Argument] = field(default_factory=dict)  # tensors in a plan's order
    positional: str = ""  # those that need no keyword, if not all the tensors that must be passed
    # More fields of a call, and sizes that `dims` name. Like a size, one that starts with `_` is no field.
    derived: Mapping[str, Derive] = field(default_factory=dict)
    floats: Mapping[str, Derive] = field(default_factory=dict)  # a plan's scalars, if not the floats that were passed
    limits: Mapping[str, tuple[int, int | None]] = field(default_factory=dict)  # of a Size, or of a name in `dims`
    check: Callable[[Any], None] | None = None  # what else must hold for the inputs
    # It serves CPU tensors, and takes what it names of a call. A str is "module.function" in `reference`.
    reference: str | Callable[..., None] = ""
    needs: str = (
        ""  # sizes without which no kernel runs. The reference then serves a GPU too, and must not wait for it.
    )
    # From a shape to the sizes and tensors of its dense call that the shape does not name.
    dense: Callable[[Shape], Shape] = lambda shape: {}
    # Fields that scratch grows with and that no shape gives, each with its greatest value.
    open_sizes: Mapping[str, int] = field(default_factory=dict)
    vendor: Callable[[Any], Product] | None = None  # from a call to what `vendor: true` stands for
    steps: Callable[[Any, Any], None] | None = None  # (a Program, a call), where that is not one launch of its plan
    scratch: Callable[[Any, Shape], int] | None = None  # (the dispatchers, a shape), where `steps` take some too
    front: "Op | None" = None  # the function, where its arguments are not those of the kernels
    # More tensors that its public function takes, each with the operation that then gets the call.
    overloads: Mapping[str, str] = field(default_factory=dict)
    # Where a batch-invariant call can be served in pieces: from a call to its larger half, or None from the least.
    halved: Derive = lambda call: None

    def __post_init__(self) -> None:
        self.slots = [slot for name, argument in self.arguments.items() for slot in argument.slots(name)]
        self.results = [name for name, one in self.arguments.items() if getattr(one, "is_result", False)]
        needed = (name for name, one in self.arguments.items() if isinstance(one, In) and one.default is REQUIRED)
        self.positional = self.positional or " ".join(needed)
        self.tensors, self.optional = {}, ()
        for name, one in self.arguments.items():
            if isinstance(one, In | Scale):
                names = [slot.name for slot in one.slots(one.called or name) if slot.kind == "Tensor"]
                self.tensors |= dict.fromkeys(names, one.dtype)
                self.optional += tuple(names) if one.optional else ()
        self.scalars = tuple(self.floats or (slot.name for slot in self.slots if slot.kind == "float"))
        self.derived = {**self.facts, **self.derived}
        if aligned := {name: one for name, one in self.arguments.items() if isinstance(one, In) and one.aligned}:

            def rows_aligned(c: Described) -> bool:
                return all(one.rows_are_aligned(c, name) for name, one in aligned.items())

            self.derived = {"_rows_aligned": rows_aligned, "aligned": rows_aligned, **self.derived}
        given = (name for own, argument in self.arguments.items() for name in argument.fields(own))
        fields = dict.fromkeys((*given, *self.compiled, *self.derived))
        self.variables = tuple(name for name in fields if name[0] != "_")
        self.Call: Any = namedtuple("Call", self.variables)  # type: ignore[misc]
        self.dense_call = functools.lru_cache(1 << 14)(lambda **shape: self.example(shape).call())

    def example(self, shape: Shape) -> "Described":
        """The call of that shape on contiguous tensors."""
        c = Described(self, {**self.defaults, **shape})
        if not c.forms():
            raise ValueError(f"{self.name} has kernels only for {' or '.join(map(describe, self.forms))}")
        c.update(c.forms()[0])
        with contextlib.suppress(KeyError):
            c.update(self.dense(c.known))
        if missing := [name for name in self.names if name not in c.known]:
            raise TypeError(f"the shape lacks {' and '.join(missing)}. {self.name} takes {', '.join(self.names)}.")
        c.read_formats()
        for name, argument in self.arguments.items():
            argument.example(c, name)
            if not isinstance(argument, Out):
                argument.check(c, name)
        c.complete(View.dense)
        return c


class Described:
    """One call. Each argument, size and derived value is an attribute, and each tensor a View."""

    def __init__(self, op: Op, values: dict[str, Any]) -> None:
        self.op, self.known = op, values
        self.origins: dict[str, str] = {}  # the tensor that gave each size

    def __contains__(self, name: str) -> bool:
        return name in self.known or name in self.op.derived

    def __getitem__(self, name: str) -> Any:
        if name not in self.known:
            self.known[name] = self.op.derived[name](self)
        return self.known[name]

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"a call of {self.op.name} has no {name}")
        return self[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self.known[name] = value

    def update(self, values: Mapping[str, Any]) -> None:
        self.known.update(values)

    def forms(self) -> list[Shape]:
        """Those that agree with the words that are known so far. A size that has no kernel matters only on a GPU."""
        known = [key for key in self.op.compiled if key in self.known]
        words = [key for key in known if isinstance(self[key], str)]
        forms = [form for form in self.op.forms if all(form[key] == self[key] for key in words)]
        return [form for form in forms if all(form[key] == self[key] for key in known)] or forms

    def read_formats(self) -> None:
        for name, argument in self.op.arguments.items():
            if isinstance(argument, Cache):
                argument.read_format(self, name)

    def check_inputs(self) -> None:
        self.read_formats()
        for name, argument in self.op.arguments.items():
            if not isinstance(argument, Out):
                argument.check(self, name)
                for size in (size for size in self.op.limits if self.origins.get(size, size) == name):
                    place = "" if size == name else f" in {name}, whose shape is {list(self[name].shape)}"
                    require_between(size, self[size], *self.op.limits[size], place)
        if self.op.check:
            self.op.check(self)

    def complete(self, allocate: Callable[[str, Sequence[Number]], View]) -> None:
        """Gives the call the outputs that it lacks, and checks them all."""
        for name, argument in self.op.arguments.items():
            if isinstance(argument, Out):
                if self[name] is None and (argument.when is None or argument.when(self)):
                    self[name] = allocate(*argument.layout(self))
                argument.check(self, name)

    def call(self) -> Any:
        """All that a plan knows."""
        return self.op.Call._make(self[name] for name in self.op.variables)
