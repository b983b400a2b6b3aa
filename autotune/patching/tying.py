"""Keeps a layer's tensors equal to the parameters of the attention module that it stands in for.

A parameter becomes a view of the layer's tensor wherever both have one dtype, so any write reaches the kernels. The
layer has converted copies of the rest: of the norms in float32, and of some e4m3 weights in 16 bits.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..runtime.formats import GROUP
from ..runtime.layer.state import as_a_whole
from ..runtime.layer.weights import Matrix
from ..runtime.reference.codes import E4M3
from .parts import INDEXER, parts_of

BUFFERS = {
    "q_a_proj": "qkv_a", "kv_a_proj_with_mqa": "qkv_a", "q_b_proj": "q_b", "q_proj": "q_b", "kv_b_proj": "kv_b",
    "o_proj": "o", "q_a_layernorm": "q_norm", "kv_a_layernorm": "kv_norm",
    "indexer.wq_b": "index_q", "indexer.wk": "index_kw", "indexer.weights_proj": "index_kw",
}  # fmt: skip
BELOW_ANOTHER = ("kv_a_proj_with_mqa", "indexer.weights_proj")  # these are the last rows of their buffers
INDEX_NORM = "indexer.k_norm"


def views_of(layer: Any, attention: torch.nn.Module) -> dict[str, Tensor]:
    """Where the layer keeps each of the attention's parameters, by name."""
    views = {}
    for name, part in parts_of(attention).items():
        if name == INDEX_NORM:
            views[f"{name}.weight"], views[f"{name}.bias"] = layer.index_norm
        elif name != INDEXER:
            weight, scale = getattr(layer, BUFFERS[name]), getattr(layer, f"{BUFFERS[name]}_scale", None)
            count = len(part.get_parameter("weight"))
            first = len(weight) - count if name in BELOW_ANOTHER else 0
            rows = weight[first : first + count]
            views[f"{name}.weight"] = rows if scale is None else rows.view(E4M3)
            if scale is not None:
                views[f"{name}.weight_scale_inv"] = scale[first // GROUP : -(-(first + count) // GROUP)]
    return views


def _addresses(attention: torch.nn.Module) -> list[int]:
    """Every step asks, and parameters() would take five times as long."""
    parts = parts_of(attention).values()
    return [one.data_ptr() for part in parts for one in part._parameters.values() if one is not None]


def _matrix(part: torch.nn.Module) -> Matrix:
    return Matrix(part.get_parameter("weight"), part.get_parameter("weight_scale_inv"))


class Tied:
    """A layer that was just made from an attention module. With `takes_over`, the parameters move into its memory.

    Otherwise they stay where their owner put them, and the layer copies them all at each call.
    """

    def __init__(self, attention: torch.nn.Module, layer: Any, *, takes_over: bool) -> None:
        self.layer, self.takes_over = layer, takes_over
        self.dtype = (layer.kv_b if layer.absorb is None else layer.absorb).dtype
        self.copied: list[tuple[Tensor, Tensor]] = []  # each copy, and its parameter
        widened = {} if layer.absorb is None else {"kv_b_proj": layer.absorb}
        for name, view in views_of(layer, attention).items():
            parameter = attention.get_parameter(name)
            if parameter.dtype == E4M3 != view.dtype:
                widened[name.removesuffix(".weight")] = view
            elif takes_over and parameter.dtype == view.dtype:
                parameter.data = as_a_whole(view)
            else:
                self.copied.append((view, parameter))
        self.widened = [(copy, _matrix(attention.get_submodule(name))) for name, copy in widened.items()]
        self.addresses, self.writes = _addresses(attention), self._count_writes()

    def holds(self, attention: torch.nn.Module) -> bool:
        return _addresses(attention) == self.addresses

    def _count_writes(self) -> int:
        tensors = (tensor for _, matrix in self.widened for tensor in matrix if tensor is not None)
        return sum(tensor._version for tensor in tensors if not tensor.is_inference())

    def widen(self, *, always: bool) -> None:
        """It is too slow for every step."""
        if (writes := self._count_writes()) != self.writes or always:
            for copy, matrix in self.widened:
                copy.copy_(matrix.real())
            self.writes = writes


@torch.no_grad()
def refresh(layers: Sequence[Tied], *, is_decode: bool) -> None:
    """Brings their copies up to date. torch does not count a write through .data, so a prefill trusts no count."""
    by_dtypes = defaultdict(list)  # a list that mixes them would take a launch for each tensor
    for tied in layers:
        for copy, parameter in tied.copied:
            by_dtypes[copy.dtype, parameter.dtype].append((copy, parameter))
    for pairs in by_dtypes.values():
        torch._foreach_copy_([copy for copy, _ in pairs], [parameter for _, parameter in pairs])
    for tied in layers:
        if tied.widened:
            tied.widen(always=not is_decode)
