"""layer_index in PyTorch, for CPU tensors."""

import functools

import torch
from torch import Tensor
from torch.nn.functional import layer_norm

from ..attention.rotary import turned
from ..cache.layout import INDEX_WIDTH, ROPE
from ..cache.scaled import quantized
from .signature import Call
from .tensors import Inputs, Outputs

EPS = 1e-6


def index(call: Call, inputs: Inputs, outputs: Outputs, weight_factor: float) -> None:
    first_groups = _plan_groups(call, inputs, outputs)
    places = inputs.places.long()
    sequence, to_end = places.clamp(min=0) // call.q_len, call.q_len - places % call.q_len
    position = inputs.lengths[sequence] - to_end
    placed = (places >= 0) & (position >= 0)
    sequence, to_end, position = sequence[placed], to_end[placed], position[placed]
    page = inputs.block_table[sequence, position // call.page_size]
    slots = (page * call.page_size + position % call.page_size).where(page >= 0, -1)
    rows = (first_groups - inputs.cu_seqlens.diff() // -call.span)[sequence] * call.span - to_end
    outputs.slots.fill_(-1)[placed] = slots.int()
    outputs.rows.fill_(call.groups * call.span - 1)[placed] = rows.int()

    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        key, weights = inputs.kw[placed].float().split([INDEX_WIDTH, call.heads], 1)
        key = layer_norm(key, [INDEX_WIDTH], inputs.norm[0], inputs.norm[1], EPS)
        q, turns = inputs.q[placed].float().unflatten(1, (call.heads, INDEX_WIDTH)), inputs.turns[placed]
        outputs.keys[placed] = _mixed(key, turns, call.interleaved).to(outputs.keys.dtype)
        codes, scales = quantized(_mixed(q, turns[:, None], call.interleaved), call.ue8m0)
        outputs.codes.flatten(0, 1)[rows] = codes.view(torch.uint8)
        outputs.weights.flatten(0, 1)[rows] = weights * weight_factor * scales[..., 0]


def _mixed(x: Tensor, turns: Tensor, interleaved: bool) -> Tensor:
    """RoPE on the first channels, and then the Hadamard transform."""
    butterfly = x.new_tensor([[1, 1], [1, -1]])
    hadamard: Tensor = functools.reduce(torch.kron, [butterfly] * (INDEX_WIDTH.bit_length() - 1))
    x = torch.cat([turned(x[..., :ROPE], turns, interleaved), x[..., ROPE:]], -1)
    return (x @ hadamard).mul_(INDEX_WIDTH**-0.5)


def _plan_groups(call: Call, inputs: Inputs, outputs: Outputs) -> Tensor:
    """Gives each sequence's first group."""
    span, counts = call.span, inputs.cu_seqlens.diff().tolist()
    first_groups = (inputs.cu_seqlens[:-1] + torch.arange(call.batch, device="cpu") * (span - 1)) // span
    outputs.group_lengths.zero_()
    outputs.ends.zero_()
    outputs.seq_ids.copy_(torch.arange(call.groups, device="cpu")[:, None])
    for sequence, (first, length) in enumerate(zip(first_groups.tolist(), inputs.lengths.tolist(), strict=True)):
        count, groups = counts[sequence], -(-counts[sequence] // span)
        own, to_end = slice(first, first + groups), torch.arange(groups * span, 0, -1, device="cpu").view(-1, span)
        outputs.ends[own] = (length - to_end + 1).clamp(min=0) * (to_end <= count)
        outputs.group_lengths[own] = outputs.ends[own, -1]
        outputs.group_table[own] = inputs.block_table[sequence, : call.table_width]
    return first_groups
