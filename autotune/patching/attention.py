"""The module that takes the place of stock attention. It keeps the stock parameters, in the memory of an MLALayer."""

import contextlib
import copy
from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from ..runtime.formats import MLA, PAGE_SIZE
from .parts import Parts, Projection, parts_of
from .steps import ForwardPass
from .support import check_part
from .tying import Tied, views_of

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


class LatentAttention(Parts):
    """Its parameters have the checkpoint's names, and are the truth. The layer is no submodule: it follows them."""

    def __init__(self, stock: Any, index: int, layer_class: Any, config: dict[str, Any]) -> None:
        super().__init__(stock)
        self.index, self.layer_class, self.layer_config = index, layer_class, config
        self.eps = stock.kv_a_layernorm.variance_epsilon
        self.tied: Tied | None = None
        self.part_classes = {name: type(part) for name, part in parts_of(self).items()}

    def new_layer(self, dtype: torch.dtype | None = None) -> Any:
        options = {"eps": self.eps, "dtype": dtype, "layer_idx": self.index}
        return self.layer_class.from_state_dict(self.layer_config, self.state_dict(), **options)

    def _check_parts(self) -> None:
        """They never run, so a hook or a wrapper that came after patching would be ignored. Every step asks."""
        for name, part in parts_of(self).items():
            if not (type(part) is self.part_classes.get(name) and _is_bare(part)):
                place = f"layers[{self.index}].self_attn.{name}"
                check_part(part, place, self.layer_config["model_type"], Projection, Parts)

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

    def forward(self, hidden_states: Tensor, *, latent_step: ForwardPass, **_: Any) -> tuple[Tensor | None, ...]:
        return self._attend(hidden_states, latent_step), None

    def _attend(self, hidden_states: Tensor, step: ForwardPass, **options: Any) -> Tensor:
        """Padding gives zeros. The decoder has brought the layer up to date."""
        assert self.tied
        buffers, cu_seqlens, seq_lens, bounds, tokens = step
        rows, kv_cache = hidden_states.detach().flatten(0, 1), buffers.rows[self.index].view(-1, PAGE_SIZE, MLA.width)
        if self.index in buffers.index_pages:
            options["index_cache"] = buffers.index_pages[self.index].flatten(0, 1)
        hidden = rows.contiguous() if tokens is None else rows[tokens]
        out: Tensor = self.tied.layer(hidden, kv_cache, buffers.block_table, cu_seqlens, seq_lens, **bounds, **options)
        if tokens is not None:
            out = rows.new_zeros(rows.shape).index_copy_(0, tokens, out)
        out = out.view(hidden_states.shape)
        if torch.is_grad_enabled():
            out = _NoGradient.apply(out, hidden_states, *self.parameters())  # type: ignore[no-untyped-call]
        return out


class SharingAttention(LatentAttention):
    """GLM-5's, whose decoder hands each layer's third output to the next. Ours is a selection, or None if unread."""

    def forward(
        self, hidden_states: Tensor, *, latent_step: ForwardPass, prev_topk_indices: Tensor | None = None, **_: Any
    ) -> tuple[Tensor | None, ...]:
        indexed, tokens = latent_step.buffers.index_pages, latent_step.tokens
        is_read = self.index + 1 < len(latent_step.buffers.rows) and self.index + 1 not in indexed
        selection = None if self.index in indexed else prev_topk_indices
        if is_read and self.index in indexed:
            count = hidden_states.shape[:2].numel() if tokens is None else len(tokens)
            selection = hidden_states.new_empty((count, self.layer_config["index_topk"]), dtype=torch.int32)
        return self._attend(hidden_states, latent_step, selection=selection), None, selection if is_read else None
