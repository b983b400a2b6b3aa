"""The functions of one package that its layer calls."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ..dispatch import Dispatcher
from . import OPERATIONS
from .rows import LayerCatalog
from .table import LayerTable, step_function

Pair = tuple[Tensor, Tensor]


class Kernels(NamedTuple):
    qkv_a_gemm: Callable[..., Tensor]
    fp8_block_gemm: Callable[..., Tensor]
    mla_gen_pre: Callable[..., Tensor]
    mla_decode: Callable[..., Pair]
    mla_gen_post: Callable[..., Tensor]
    gather_mla: Callable[..., Tensor]
    mla_prefill: Callable[..., Pair]
    merge_states: Callable[..., Pair]
    layer_prepare: Callable[..., Any]
    layer_rows: Callable[..., Tensor]
    gemm: Callable[..., Tensor]  # qkv_a_gemm for the other 16-bit projections, which need no rows of their own
    table: LayerTable

    def batch_invariant(self) -> "Kernels":
        """The glue works on each token by itself anyway."""
        names = "qkv_a_gemm", "fp8_block_gemm", "gemm", "mla_gen_pre", "mla_decode", "mla_gen_post"
        changed: dict[str, Any] = {name: functools.partial(getattr(self, name), batch_invariant=True) for name in names}
        return self._replace(**changed)


def kernels_of(dispatchers: Mapping[str, Dispatcher], catalog: LayerCatalog) -> Kernels:
    products = dispatchers["qkv_a_gemm"]
    others = Dispatcher(products.signature, products.catalog, products.kernels, warns=False)
    steps = {name: step_function(dispatchers[name]) for name in OPERATIONS}
    return Kernels(**steps, gemm=step_function(others), table=LayerTable(catalog, dispatchers))
