"""A sparse layer's call as one operator, for torch.compile."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..library import register
from .indexer import IndexWeights
from .kernels import Kernels
from .schedule import NUMBERS, Options, Shape
from .sparse_step import Selector, SparseKernels, SparseStep
from .step import Batch
from .weights import Weights

SCHEMA = (
    "(Tensor hidden, Tensor(a!) kv_cache, Tensor block_table, Tensor cu_seqlens, Tensor seq_lens, Tensor?[] weights, "
    "Tensor(b!) out, SymInt topk, bool index_interleaved, Tensor?[] indexer, Tensor(c!)? index_cache, "
    f"Tensor(d!)? selection, {NUMBERS})"
)


def sparse_operator(kernels: Kernels, sparse: SparseKernels) -> Callable[..., None]:
    def launch(
        hidden: Tensor, kv_cache: Tensor, block_table: Tensor, cu_seqlens: Tensor, seq_lens: Tensor,
        weights: list[Tensor], out: Tensor, topk: int, interleaved: bool, indexer: list[Tensor],
        index_cache: Tensor | None, selection: Tensor | None, *numbers: Any,
    ) -> None:  # fmt: skip
        batch, split = Batch(hidden, kv_cache, block_table, cu_seqlens, seq_lens, None), len(Shape._fields)
        index_weights = None if indexer[0] is None else IndexWeights._make(indexer)
        selector = Selector(topk, interleaved, index_weights, index_cache, selection)
        step = SparseStep(kernels, sparse, Shape._make(numbers[:split]), Weights._make(weights), batch, selector)
        step.run(Options(*numbers[split:]), out)

    return register("sparse_mla_layer", SCHEMA, launch)
