"""The public mla_gen_post."""

from collections.abc import Callable

from torch import Tensor

from ..absorb.function import eager, traceable
from ..absorb.signature import POST
from ..dispatch import Dispatcher

SIGNATURE = POST.signature()


def launcher(dispatcher: Dispatcher) -> Callable[..., Tensor]:
    launch = eager(POST, dispatcher)
    return lambda attn, w_uv, out=None, batch_invariant=False: launch(attn, w_uv, out, batch_invariant)


def define(dispatcher: Dispatcher) -> Callable[..., Tensor]:
    multiply = traceable(POST, dispatcher)

    def mla_gen_post(attn: Tensor, w_uv: Tensor, *, out: Tensor | None = None, batch_invariant: bool = False) -> Tensor:
        """attn[T, H, 512] @ w_uv[H, 512, v] for each head, summed in float32. Gives [T, H, v].

        Either of the last two dimensions of `w_uv` may be the contiguous one. No gradient is recorded.
        With `batch_invariant=True`, a token's bits do not depend on the other tokens or on their number.
        """
        return multiply(attn, w_uv, out, batch_invariant)

    return mla_gen_post
