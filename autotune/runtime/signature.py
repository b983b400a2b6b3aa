"""What dispatch, launch plans and tables know about an operation."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from .promises import Promise

Shape = Mapping[str, Any]  # sizes, and dtypes by name

MAX_POSITIONS = 2**31 - 1  # lengths and indices are int32, so a kernel sees no more of a cache than this

ACTIVATIONS: tuple[Shape, ...] = ({"dtype": "bf16"}, {"dtype": "fp16"})
CACHED = tuple({**form, "kv_dtype": narrow or form["dtype"]} for narrow in ("", "fp8") for form in ACTIVATIONS)


@dataclass(eq=False)
class Signature:
    name: str
    _: KW_ONLY
    keys: tuple[str, ...] = ()  # a row serves only calls that equal it in these
    axes: tuple[str, ...] = ()  # a call rounds up on each of these in turn
    sizes: tuple[str, ...] = ()  # a shape's other names, where an axis is a field of the call that follows from them
    forms: Sequence[Shape] = ({},)  # the values of the keys that are built into a kernel. The first that fits is usual.
    facts: Mapping[str, Callable[[Shape], int]] = field(default_factory=dict)  # numbers that follow from a form
    defaults: Mapping[str, int] = field(default_factory=dict)  # for sizes and keys that a shape leaves out
    # For a key that is not compiled: the value whose rows serve those that have none.
    lenders: Mapping[str, int] = field(default_factory=dict)
    promises: tuple[Promise, ...] = ()  # that its kernels check. Where several are broken, the first is raised.
    tuned: bool = True  # False where there is nothing to search, and the first fallback that fits is the kernel
    calls: tuple[str, ...] = ()  # operations that it runs
    brings: tuple[str, ...] = ()  # others that a package holds wherever it holds this one
    # An Op works these out from its arguments.
    tensors: Mapping[str, str] = field(default_factory=dict)  # a plan's, each with its dtype or the key that holds it
    optional: tuple[str, ...] = ()  # tensors that may be None, which a kernel gets as a null pointer
    scalars: tuple[str, ...] = ()  # floats that a plan takes after its tensors
    variables: tuple[str, ...] = ()  # the fields of a call, which expressions may use
    dense_call: Callable[..., Any] = dict  # from a shape's entries to the call on contiguous tensors

    @property
    def compiled(self) -> tuple[str, ...]:
        return tuple(self.forms[0])

    @property
    def names(self) -> tuple[str, ...]:
        """The entries of a shape."""
        return (*(self.sizes or self.axes), *self.keys)

    @property
    def reports(self) -> list[str]:
        """The names that stand for its promises' words."""
        return [promise.name for promise in self.promises]

    def form_facts(self, form: Shape) -> dict[str, int]:
        """The numbers that are known when a kernel is compiled."""
        sizes = {name: form[name] for name in self.compiled if isinstance(form[name], int)}
        return sizes | {name: fact(form) for name, fact in self.facts.items()}

    def serving_keys(self, key: Shape) -> list[Shape]:
        """The keys whose rows may serve a call, its own first."""
        return [key, {**key, **self.lenders}]


def bytes_of(key: str) -> Callable[[Shape], int]:
    """The fact of how wide that dtype is."""
    return lambda form: 1 if form[key] in ("fp8", "int8") else 2


def describe(shape: Shape) -> str:
    """The form that --shape takes."""
    return ",".join(f"{name}={value}" for name, value in shape.items())
