"""layer_rows and its CPU reference. Only the layer calls it, on tensors of its own, so nothing is checked."""

import functools
from collections.abc import Callable

from torch import Tensor

from ..arguments import DTYPE_NAMES
from ..attention.rotary import turned
from ..cache.layout import ROPE
from ..dispatch import Dispatcher, Memo
from ..plans import Run
from ..tensors import layout, rows_are_aligned, strides
from .signature import SIGNATURE, Call

__all__ = ["SIGNATURE", "launcher"]


def reference(interleaved: bool, x: Tensor, sources: Tensor | None, turns: Tensor | None, out: Tensor) -> None:
    if sources is not None:
        out.copy_(x[sources])
        turns = None if turns is None else turns[sources]
    if turns is not None:
        out[..., -ROPE:] = turned(out[..., -ROPE:], turns[:, None], interleaved)
    if sources is not None:
        out[sources < 0] = 0


def launcher(dispatcher: Dispatcher) -> Callable[..., Tensor]:
    memo = Memo()

    def bind(x: Tensor, out: Tensor, has_sources: bool, has_turns: bool, interleaved: bool) -> Run:
        if not x.is_cuda:
            return functools.partial(reference, interleaved)
        layouts = DTYPE_NAMES[x.dtype], strides(x)[0], strides(out)[0], rows_are_aligned(x)
        return dispatcher.bind(Call._make((*out.shape, *layouts, has_sources, has_turns, interleaved)), x.get_device())

    def launch(x: Tensor, sources: Tensor | None, turns: Tensor | None = None, interleaved: bool = True) -> Tensor:
        """Gives the rows of x [T, H, width] that `sources` names, with zeros for -1, or with no `sources` x itself.

        The last 64 channels of each head are turned by `turns` [T, 64], if there are any.
        """
        out = x if sources is None else x.new_empty((*sources.shape, *x.shape[1:]))
        options = sources is not None, turns is not None, interleaved
        key = layout(x), out.shape, options
        run = memo.runs.get(key) or memo.remember(key, bind(x, out, *options))
        run(x, sources, turns, out)
        return out

    return launch
