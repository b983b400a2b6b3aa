"""layer_prepare. Only the layer calls it, and has checked the caller's arguments."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..arguments import DTYPE_NAMES
from ..cache.checks import holds_scales, scale_parts
from ..cache.layout import LATENT, ROPE
from ..dispatch import Dispatcher, Memo
from ..plans import Run
from ..tensors import layouts, require_tensor, rows_are_aligned, strides
from .reference import prepare
from .signature import SIGNATURE, Call, Schedule
from .tensors import Absorbed, Expanded, Inputs

__all__ = ["SIGNATURE", "launcher"]


def outputs_for(inputs: Inputs, schedule: Schedule, head_shape: tuple[int, int]) -> Expanded | Absorbed:
    tokens, batch, indices = inputs.qkv.shape[0], inputs.seq_lens.shape[0], inputs.seq_lens.new_empty
    turns = inputs.qkv.new_empty((tokens, ROPE), dtype=torch.float32)
    if schedule.passes:
        return Expanded(turns, indices((schedule.passes, 2, batch + 1)), inputs.qkv.new_empty((tokens, *head_shape)))
    return Absorbed(turns, indices(batch * schedule.q_len), indices(batch), indices(tokens))


def check_constants(q_norm: Tensor | None, kv_norm: Tensor, frequencies: Tensor, device: torch.device) -> None:
    """These are buffers of the layer, which a user can replace."""
    if q_norm is not None:
        require_tensor("q_norm", q_norm, [torch.float32], device, ("q_lora_rank",))
    require_tensor("kv_norm", kv_norm, [torch.float32], device, (LATENT,))
    require_tensor("frequencies", frequencies, [torch.int32], device, (ROPE,))


def describe_call(inputs: Inputs, schedule: Schedule, heads_width: int, interleaved: bool, on_device: bool) -> Call:
    qkv, q_norm, kv_norm, _, kv_cache, block_table, _, _ = inputs
    (tokens, width), (pages, page_size, _), q_rank = qkv.shape, kv_cache.shape, 0 if q_norm is None else len(q_norm)
    aligned = all(rows_are_aligned(tensor) for tensor in (qkv, q_norm, kv_norm) if tensor is not None)
    return Call._make((
        tokens, len(block_table), page_size, DTYPE_NAMES[qkv.dtype], DTYPE_NAMES[kv_cache.dtype], kv_cache.itemsize,
        pages, q_rank, heads_width, interleaved, on_device, aligned and (q_rank | heads_width) % 8 == 0,
        width, *strides(kv_cache)[:2], strides(block_table)[0], holds_scales(kv_cache), *schedule,
    ))  # fmt: skip


def launcher(dispatcher: Dispatcher) -> Callable[..., Any]:
    memo = Memo()

    def bind(inputs: Inputs, schedule: Schedule, heads_width: int, interleaved: bool, on_device: bool) -> Run:
        check_constants(inputs.q_norm, inputs.kv_norm, inputs.frequencies, inputs.qkv.device)
        call = describe_call(inputs, schedule, heads_width, interleaved, on_device)
        return dispatcher.bind(call, inputs.qkv.get_device())

    def launch(
        inputs: Inputs, schedule: Schedule, head_shape: tuple[int, int], interleaved: bool,
        eps: float, rope_factor: float, kv_scale: float | Tensor | None,
    ) -> Expanded | Absorbed:  # fmt: skip
        """Norms q_a in place and caches the keys. `head_shape` is that of one token's result of attention."""
        outputs, (scale, factor) = outputs_for(inputs, schedule, head_shape), scale_parts(kv_scale)
        if not inputs.qkv.is_cuda:
            prepare(inputs, outputs, schedule, interleaved, scale, eps, rope_factor, factor)
            return outputs
        options = schedule, head_shape[0] * head_shape[1], interleaved, scale is not None
        key = layouts(*inputs[:6]), options
        run = memo.runs.get(key) or memo.remember(key, bind(inputs, *options))
        plan = (*outputs[1:], None, None, None) if schedule.passes else (None, None, *outputs[1:])
        run(*inputs, scale, outputs.turns, *plan, eps, rope_factor, factor)
        return outputs

    return launch
