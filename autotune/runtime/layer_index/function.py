"""layer_index. Only the layer calls it, and has checked the caller's arguments."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from ..arguments import DTYPE_NAMES
from ..cache.layout import INDEX_WIDTH
from ..dispatch import Dispatcher, Memo
from ..tensors import strides
from .reference import index
from .signature import SIGNATURE, Call
from .tensors import Inputs, Outputs, groups_for

__all__ = ["SIGNATURE", "launcher"]


def describe_call(inputs: Inputs, q_len: int, kv_len: int, page_size: int, interleaved: bool, ue8m0: bool) -> Call:
    (tokens, width), batch = inputs.kw.shape, inputs.lengths.shape[0]
    groups, span = groups_for(tokens, batch, q_len)
    return Call(
        tokens, width - INDEX_WIDTH, DTYPE_NAMES[inputs.q.dtype], batch, page_size, q_len, span, groups,
        -(-kv_len // page_size), strides(inputs.block_table)[0], interleaved, ue8m0, kv_len,
    )  # fmt: skip


def outputs_for(inputs: Inputs, call: Call) -> Outputs:
    new, indices, rows = inputs.q.new_empty, inputs.places.new_empty, (call.groups, call.span)
    return Outputs(
        new((call.tokens, INDEX_WIDTH)), indices(call.tokens), indices(call.tokens),
        new((*rows, call.heads, INDEX_WIDTH), dtype=torch.uint8), new((*rows, call.heads), dtype=torch.float32),
        indices((call.groups, call.table_width)), indices(call.groups), indices(rows), indices(rows),
    )  # fmt: skip


def launcher(dispatcher: Dispatcher) -> Callable[..., Outputs]:
    memo = Memo()

    def launch(
        tensors: Iterable[Tensor], q_len: int, kv_len: int, page_size: int, interleaved: bool, ue8m0: bool
    ) -> Outputs:
        """`tensors` are the Inputs. `q_len` and `kv_len` are those of the schedule that layer_prepare followed."""
        inputs = Inputs._make(tensors)
        call = describe_call(inputs, q_len, kv_len, page_size, interleaved, ue8m0)
        outputs, weight_factor = outputs_for(inputs, call), (call.heads * INDEX_WIDTH) ** -0.5
        if not inputs.q.is_cuda:
            index(call, inputs, outputs, weight_factor)
            return outputs
        key = call, inputs.q.get_device()
        run = memo.runs.get(key) or memo.remember(key, dispatcher.bind(*key))
        run(*inputs, *outputs, weight_factor)
        return outputs

    return launch
