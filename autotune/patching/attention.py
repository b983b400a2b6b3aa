"""The modules that take the place of stock attention and its rotary embedding."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from ..runtime.cache.layout import PAGE_SIZE, WIDTH
from .steps import Step

NO_TRAINING = "a patched model is for inference, and its attention has no {}. Train the model before it is patched."


class _NoGradient(torch.autograd.Function):
    """Without it, a backward pass would go round attention by the residual, and give wrong gradients."""

    @staticmethod
    def forward(_: Any, hidden: Tensor, out: Tensor) -> Tensor:
        return out

    @staticmethod
    def backward(*_: Any) -> NoReturn:
        raise RuntimeError(NO_TRAINING.format("gradient"))


class LatentAttention(torch.nn.Module):
    def __init__(self, layer: torch.nn.Module, index: int) -> None:
        super().__init__()
        self.layer, self.index = layer, index

    def forward(self, hidden_states: Tensor, *, latent_step: Step, **_: Any) -> tuple[Tensor, None]:
        """Padding gives zeros."""
        buffers, cu_seqlens, seq_lens, bounds, tokens = latent_step
        rows, kv_cache = hidden_states.detach().flatten(0, 1), buffers.rows[self.index].view(-1, PAGE_SIZE, WIDTH)
        hidden = rows.contiguous() if tokens is None else rows[tokens]
        out = self.layer(hidden, kv_cache, buffers.block_table, cu_seqlens, seq_lens, **bounds)
        if tokens is not None:
            out = rows.new_zeros(rows.shape).index_copy_(0, tokens, out)
        out = out.view(hidden_states.shape)
        if hidden_states.requires_grad:
            out = _NoGradient.apply(hidden_states, out)  # type: ignore[no-untyped-call]
        return out, None


class NoRotation(torch.nn.Module):
    """The layer works out its own angles."""

    def forward(self, *_: Any, **__: Any) -> None:
        return None
