"""The public qsa_compress."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..arguments import DTYPE_NAMES, require_tensors
from ..dispatch import Dispatcher, Memo
from ..library import register
from ..plans import Run
from ..qsa.inputs import Inputs, checked_count, checked_eps
from ..qsa.reference import compress
from ..qsa.sizes import EPS, MAX_SIZE, RATIO
from ..tensors import layouts, only_if_apart, require_no_self_overlap, require_tensor, strides
from .signature import SIGNATURE, Call

__all__ = ["SIGNATURE", "define", "launcher"]

SCHEMA = (
    "(Tensor raw_k, Tensor(a!) block_keys, Tensor(b!) recent_keys, Tensor cu_seqlens, Tensor seq_lens, "
    "Tensor norm_weight, Tensor cos, Tensor sin, SymInt ratio, float eps)"
)


def bind(dispatcher: Dispatcher, inputs: Inputs, ring: Tensor, ratio: int) -> Run:
    inputs.check("raw_k", "tokens")
    raw_k, block_keys = inputs.x, inputs.block_keys
    (tokens, width), batch = raw_k.shape, len(block_keys)
    require_tensor("recent_keys", ring, [raw_k.dtype], raw_k.device, (batch, "slots", width))
    if ring.shape[1] < ratio - 1:
        raise ValueError(
            f"recent_keys holds {ring.shape[1]} keys of a request, but an unfinished block has up to {ratio - 1}. "
            f"Give it {ratio - 1} slots, and one more for each token that may be undone."
        )
    require_no_self_overlap("block_keys", block_keys)
    require_no_self_overlap("recent_keys", ring)
    if not (tokens and batch):
        return lambda *_: None

    def reference(*arguments: Any) -> None:
        *given, recent_keys, eps = arguments
        compress(Inputs(*given), recent_keys, ratio, eps)

    run: Run = reference
    if raw_k.is_cuda:
        call = Call._make((
            tokens, batch, width, DTYPE_NAMES[raw_k.dtype], ratio, inputs.longest(ratio), min(ring.shape[1], MAX_SIZE),
            strides(raw_k)[0], *strides(block_keys)[:2], *strides(ring)[:2], *inputs.rotary_fields(),
        ))  # fmt: skip
        run = dispatcher.bind(call, raw_k.get_device())
    tensors = dict(zip(SIGNATURE.tensors, (*inputs, ring), strict=True))
    return only_if_apart(run, tensors, ["block_keys", "recent_keys"])


def launcher(dispatcher: Dispatcher) -> Callable[..., None]:
    """The eager call. Everything that `key` determines is checked and bound once."""
    memo = Memo()

    def launch(
        raw_k: Tensor, block_keys: Tensor, recent_keys: Tensor, cu_seqlens: Tensor, seq_lens: Tensor,
        norm_weight: Tensor, cos: Tensor, sin: Tensor, ratio: int = RATIO, eps: float = EPS,
    ) -> None:  # fmt: skip
        inputs = Inputs(raw_k, block_keys, cu_seqlens, seq_lens, norm_weight, cos, sin)
        ratio = checked_count("ratio", ratio)
        key = layouts(*inputs, recent_keys), ratio
        run = memo.runs.get(key) or memo.remember(key, bind(dispatcher, inputs, recent_keys, ratio))
        run(*inputs, recent_keys, checked_eps(eps))

    return launch


def define(dispatcher: Dispatcher) -> Callable[..., None]:
    launch = launcher(dispatcher)
    operator = register("qsa_compress", SCHEMA, launch)

    def qsa_compress(
        raw_k: Tensor,
        block_keys: Tensor,
        recent_keys: Tensor,
        cu_seqlens: Tensor,
        seq_lens: Tensor,
        *,
        norm_weight: Tensor,
        cos: Tensor,
        sin: Tensor,
        ratio: int = RATIO,
        eps: float = EPS,
    ) -> None:
        """Pools the packed raw_k [T, D] into block_keys [B, blocks, D]: the mean of `ratio` keys, normed and turned.

        `seq_lens` counts the new tokens too. recent_keys [B, R, D] keeps raw keys at position % R for the next call.
        With R >= S + ratio - 1, lowering a length by up to S undoes those tokens.
        """
        require_tensors(raw_k=raw_k, block_keys=block_keys, recent_keys=recent_keys, cu_seqlens=cu_seqlens)
        require_tensors(seq_lens=seq_lens, norm_weight=norm_weight, cos=cos, sin=sin)
        if not torch.compiler.is_compiling():
            return launch(raw_k, block_keys, recent_keys, cu_seqlens, seq_lens, norm_weight, cos, sin, ratio, eps)
        constants = norm_weight.detach(), cos.detach(), sin.detach()
        return operator(raw_k.detach(), block_keys, recent_keys, cu_seqlens, seq_lens, *constants, ratio, eps)

    return qsa_compress
