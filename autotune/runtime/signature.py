"""What dispatch and launch plans know about an operation."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .promises import Promise

Shape = Mapping[str, Any]  # sizes, and dtypes by name

MAX_POSITIONS = 2**31 - 1  # lengths and indices are int32, so a kernel sees no more of a cache than this


def _no_facts(form: Shape) -> Mapping[str, int]:
    return {}


class Signature(NamedTuple):
    name: str
    keys: tuple[str, ...]  # a row serves only calls that equal it in these
    axes: tuple[str, ...]  # a call rounds up on each of these in turn
    compiled: tuple[str, ...]  # the keys that are built into a kernel
    tensors: Mapping[str, str]  # a plan's arguments in order, each with its dtype or the key that holds it
    variables: tuple[str, ...]  # the fields of a call, which expressions may use
    dense_call: Callable[..., Any]  # from a shape's entries to the call on contiguous tensors
    sizes: tuple[str, ...] = ()  # a shape's other names, where an axis is a field of the call that follows from them
    scalars: tuple[str, ...] = ()  # floats that a plan takes after its tensors
    optional: tuple[str, ...] = ()  # tensors that may be None, which a kernel gets as a null pointer
    promises: tuple[Promise, ...] = ()  # that its kernels check. Where several are broken, the first is raised.
    lenders: Mapping[str, int] = {}  # for a key that is not compiled: the value whose rows serve those that have none
    tuned: bool = True  # False where there is nothing to search, and the first fallback that fits is the kernel
    form_facts: Callable[[Shape], Mapping[str, int]] = _no_facts  # fields of a call that follow from the compiled keys
    # Operations that it runs. Its `launcher`, `define` and `scratch_bytes` take their dispatchers after its own.
    calls: tuple[str, ...] = ()
    narrow_cache: str = "fp8"  # what `kv_dtype` may be besides 16 bits
    # Fields of a call that scratch grows with and that no shape gives, each with its greatest value.
    open_sizes: Mapping[str, int] = {}
    # Where a batch-invariant call can be served in pieces: from a call to its larger half, or None from the least.
    halved: Callable[[Any], Any] = lambda call: None

    @property
    def names(self) -> tuple[str, ...]:
        """The entries of a shape."""
        return (*(self.sizes or self.axes), *self.keys)

    @property
    def reports(self) -> list[str]:
        """The names that stand for its promises' words."""
        return [promise.name for promise in self.promises]

    def serving_keys(self, key: Shape) -> list[Shape]:
        """The keys whose rows may serve a call, its own first."""
        return [key, {**key, **self.lenders}]


def describe(shape: Shape) -> str:
    """The form that --shape takes."""
    return ",".join(f"{name}={value}" for name, value in shape.items())
