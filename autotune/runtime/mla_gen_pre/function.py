"""The public mla_gen_pre."""

from collections.abc import Callable

from torch import Tensor

from ..absorb.function import eager, traceable
from ..absorb.signature import PRE
from ..dispatch import Dispatcher

SIGNATURE = PRE.signature()


def launcher(dispatcher: Dispatcher) -> Callable[..., Tensor]:
    launch = eager(PRE, dispatcher)
    return lambda q_nope, w_uk, out=None: launch(q_nope, w_uk, out)


def define(dispatcher: Dispatcher) -> Callable[..., Tensor]:
    multiply = traceable(PRE, dispatcher)

    def mla_gen_pre(q_nope: Tensor, w_uk: Tensor, *, out: Tensor | None = None) -> Tensor:
        """q_nope[T, H, nope] @ w_uk[H, nope, 512] for each head, summed in float32. Gives [T, H, 512].

        Either of the last two dimensions of `w_uk` may be the contiguous one. No gradient is recorded.
        """
        return multiply(q_nope, w_uk, out)

    return mla_gen_pre
