"""The module that takes the place of stock attention. It keeps the stock parameters, in the memory of an MLALayer."""

import contextlib
import copy
from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from ..runtime.formats import MLA, PAGE_SIZE
from .steps import ForwardPass
from .support import check_part
from .tying import Projection, Tied, views_of

NO_TRAINING = "a patched model is for inference, and its attention has no {}. Train the model before it is patched."


class _NoGradient(torch.autograd.Function):
    """Without it, a backward pass would go round attention by the residual, and give wrong gradients."""

    @staticmethod
    def forward(_: Any, out: Tensor, *inputs: Tensor) -> Tensor:
        return out

    @staticmethod
    def backward(*_: Any) -> NoReturn:
        raise RuntimeError(NO_TRAINING.format("gradient"))


def _is_bare(module: torch.nn.Module) -> bool:
    return not (module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


class LatentAttention(torch.nn.Module):
    """Its parameters have the checkpoint's names, and are the truth. The layer is no submodule: it follows them."""

    def __init__(self, stock: Any, index: int, layer_class: Any, config: dict[str, Any]) -> None:
        super().__init__()
        self.index, self.layer_class, self.layer_config = index, layer_class, config
        self.eps = stock.kv_a_layernorm.variance_epsilon
        self.tied: Tied | None = None
        for name, module in stock.named_children():  # transformers makes a draft layer's norms of these norms' class
            self.add_module(name, module if "norm" in name else Projection(module))
        self.part_classes = {type(part) for part in self.children()}

    def new_layer(self, dtype: torch.dtype | None = None) -> Any:
        return self.layer_class.from_state_dict(self.layer_config, self.state_dict(), eps=self.eps, dtype=dtype)

    def _check_parts(self) -> None:
        """They never run, so a hook or a wrapper that came after patching would be ignored. Every step asks."""
        for name, part in self._modules.items():
            if part is not None and not (type(part) in self.part_classes and _is_bare(part)):
                place = f"layers[{self.index}].self_attn.{name}"
                check_part(part, place, self.layer_config["model_type"], Projection)

    def current(self, dtype: torch.dtype) -> Tied:
        """Parameters that were assigned may be shared with a trainer, so they are left in that memory."""
        self._check_parts()
        if not (self.tied and self.tied.holds(self) and self.tied.dtype == dtype):
            self.tied = Tied(self, self.new_layer(dtype), takes_over=False)
        return self.tied

    def take_over(self) -> None:
        """It does nothing where the parameters are in the layer already."""
        if not (self.tied and self.tied.holds(self) and self.tied.takes_over):
            self.tied = None
            with contextlib.suppress(TypeError, ValueError):  # as on the meta device. A call will say what is wrong.
                self.tied = Tied(self, self.new_layer(), takes_over=True)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = [(one.device, one.dtype) for one in self.parameters()]
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if before != [(one.device, one.dtype) for one in self.parameters()]:
            self.take_over()
        return self

    def __getstate__(self) -> dict[str, Any]:
        """A copy's parameters have memory of their own."""
        return {**super().__getstate__(), "tied": None}  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(self.__getstate__(), memo))
        twin.take_over()
        return twin

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *others: Any) -> None:
        """A state may also have a layer's own tensors, under `layer.`."""
        inner = f"{prefix}layer."
        if own := {key.removeprefix(inner): state.pop(key) for key in list(state) if key.startswith(inner)}:
            layer = self.new_layer()
            layer.load_state_dict(own)
            state |= {prefix + name: tensor for name, tensor in views_of(layer, self).items()}
        super()._load_from_state_dict(state, prefix, *others)

    def forward(self, hidden_states: Tensor, *, latent_step: ForwardPass, **_: Any) -> tuple[Tensor, None]:
        """Padding gives zeros. The decoder has brought the layer up to date."""
        assert self.tied
        buffers, cu_seqlens, seq_lens, bounds, tokens = latent_step
        rows, kv_cache = hidden_states.detach().flatten(0, 1), buffers.rows[self.index].view(-1, PAGE_SIZE, MLA.width)
        hidden = rows.contiguous() if tokens is None else rows[tokens]
        out = self.tied.layer(hidden, kv_cache, buffers.block_table, cu_seqlens, seq_lens, **bounds)
        if tokens is not None:
            out = rows.new_zeros(rows.shape).index_copy_(0, tokens, out)
        out = out.view(hidden_states.shape)
        if torch.is_grad_enabled():
            out = _NoGradient.apply(out, hidden_states, *self.parameters())  # type: ignore[no-untyped-call]
        return out, None
