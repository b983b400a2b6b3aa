"""The public mla_gen_post."""

from collections.abc import Callable

from torch import Tensor

from ..absorb.function import eager, traceable
from ..absorb.signature import POST
from ..dispatch import Dispatcher

SIGNATURE = POST.signature()


def launcher(dispatcher: Dispatcher) -> Callable[..., Tensor]:
    launch = eager(POST, dispatcher)
    return lambda attn, w_uv, out=None: launch(attn, w_uv, out)


def define(dispatcher: Dispatcher) -> Callable[..., Tensor]:
    multiply = traceable(POST, dispatcher)

    def mla_gen_post(attn: Tensor, w_uv: Tensor, *, out: Tensor | None = None) -> Tensor:
        """attn[T, H, 512] @ w_uv[H, 512, v] for each head, summed in float32. Gives [T, H, v].

        Either of the last two dimensions of `w_uv` may be the contiguous one. No gradient is recorded.
        """
        return multiply(attn, w_uv, out)

    return mla_gen_post
