"""The rule that takes a call with `batch_invariant=True` to a kernel."""

from collections.abc import Callable
from typing import Any

from .declare import Op
from .selection import Catalog, Gpu, NotTunedError, Series, arch_advice
from .signature import Signature, describe

BrokenConstraint = Callable[[str, Any], str | None]  # names what keeps a kernel from serving a call, if anything does


def series_for(catalog: Catalog, signature: Signature, call: Any, gpu: Gpu, broken: BrokenConstraint) -> Series | None:
    """The first whose last kernel takes the call at a size of 1 on every axis, so that no batch can sway the choice."""
    least = call._replace(**dict.fromkeys(signature.axes, 1))
    return next(
        (series for series in catalog.invariant.get(gpu.arch, ()) if not broken(series[-1].kernel, least)), None
    )


def largest_piece(series: Series, op: Op, call: Any, broken: BrokenConstraint) -> Any:
    """The call itself, unless it is too large for the series and the operation can serve it in pieces."""
    while broken(series[-1].kernel, call) and (half := op.halved(call)):
        call = half
    return call


def select_invariant(catalog: Catalog, signature: Signature, call: Any, gpu: Gpu, broken: BrokenConstraint) -> str:
    """A call that outgrows its series is refused, because the next series would give other bits."""
    if not (series := series_for(catalog, signature, call, gpu, broken)):
        key = describe({name: getattr(call, name) for name in signature.keys})
        fix = (
            f"Run `tilefit emit --arch sm_{gpu.arch}`. "
            "A --space file that has its own `fallbacks` must list `invariant` ones too."
        )
        raise NotTunedError(
            f"this package holds no batch-invariant kernel for {signature.name} at {key} on {gpu.name}. "
            + arch_advice(gpu, fix)
        )
    for row in series:
        if row.holds(call) and not broken(row.kernel, call):
            return row.kernel
    sizes = describe({name: getattr(call, name) for name in signature.axes})
    raise ValueError(
        f"{signature.name} at {sizes} is too large for batch_invariant=True, whose kernel needs "
        f"`{broken(series[-1].kernel, call)}`. Make several smaller calls."
    )
