"""What dispatch and launch plans know about an operation."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

Shape = Mapping[str, Any]  # sizes, and dtypes by name


class Signature(NamedTuple):
    name: str
    keys: tuple[str, ...]  # a row serves only calls that equal it in these
    axes: tuple[str, ...]  # a call rounds up on each of these in turn
    compiled: tuple[str, ...]  # the keys that are built into a kernel
    tensors: Mapping[str, str]  # a plan's arguments in order, each with its dtype or the key that holds it
    variables: tuple[str, ...]  # the fields of a call, which expressions may use
    dense_call: Callable[..., Any]  # from a shape's entries to the call on contiguous tensors


def describe(shape: Shape) -> str:
    """The form that --shape takes."""
    return ",".join(f"{name}={value}" for name, value in shape.items())
