"""The public mla_gen_pre."""

from collections.abc import Callable

from torch import Tensor

from ..absorb.function import eager, traceable
from ..absorb.signature import PRE
from ..dispatch import Dispatcher

SIGNATURE = PRE.signature()


def launcher(dispatcher: Dispatcher) -> Callable[..., Tensor]:
    launch = eager(PRE, dispatcher)
    return lambda q_nope, w_uk, out=None, batch_invariant=False: launch(q_nope, w_uk, out, batch_invariant)


def define(dispatcher: Dispatcher) -> Callable[..., Tensor]:
    multiply = traceable(PRE, dispatcher)

    def mla_gen_pre(
        q_nope: Tensor, w_uk: Tensor, *, out: Tensor | None = None, batch_invariant: bool = False
    ) -> Tensor:
        """q_nope[T, H, nope] @ w_uk[H, nope, 512] for each head, summed in float32. Gives [T, H, 512].

        Either of the last two dimensions of `w_uk` may be the contiguous one. No gradient is recorded.
        With `batch_invariant=True`, a token's bits do not depend on the other tokens or on their number.
        """
        return multiply(q_nope, w_uk, out, batch_invariant)

    return mla_gen_pre
