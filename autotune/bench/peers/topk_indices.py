"""The peer of topk_indices."""

import functools
from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from ...runtime.formats import PAGE_SIZE, TOP_K
from . import PeerCall
from .mla_decode import is_hopper
from .sglang_jit import build

ROW_ALIGNMENT = 4  # scores


@functools.cache
def _kernels(library: Any) -> Any:
    clusters = build(library, "occupancy/cluster_probe.cuh", {"clusters": "get_max_active_clusters"}).clusters
    limits = {"SGL_TOPK_V2_MAX_C8_OCC2": clusters(8, 2), "SGL_TOPK_V2_MAX_C16_OCC1": clusters(16, 1)}
    functions = {name: f"TopKKernel<true>::{name}" for name in ("plan", "transform_paged")}
    return build(library, "deepseek_v4/topk_v2.cuh", functions, SGL_TOPK_MODE=1, **limits)


def sglang(
    library: Any, logits: Tensor, ends: Tensor, k: int, block_table: Tensor | None = None, **_: Any
) -> PeerCall | None:
    """Its picks come in no fixed order. The call also takes other scores of the same shape."""
    if k > TOP_K or not is_hopper(logits.device):
        return None
    kernels, plan, out = _kernels(library), ends.new_zeros(len(ends) + 1, 2), ends.new_empty(len(ends), k)
    kernels.plan(ends, plan, -1)
    if spare := -logits.stride(0) % ROW_ALIGNMENT:
        logits = pad(logits, (0, spare))

    def call(scores: Tensor = logits) -> Tensor:
        kernels.transform_paged(scores, ends, block_table, out, PAGE_SIZE, plan, None)
        return out

    return call
