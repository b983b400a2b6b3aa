"""Random weights and inputs for the whole layer."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..ops.fp8_block_gemm.problem import inputs as product_inputs
from ..ops.problem import Tensors
from ..runtime.formats import INDEX, MLA, MLA_SCALED
from ..runtime.tensors import DTYPES
from ..workloads.layer import LayerCall
from ..workloads.models import MLA_KEYS, Deployment
from .layer_caches import as_cached, write_index_keys

THETA, EPS = 1e4, 1e-6  # no value of these, nor YaRN, changes the work
FILL_PAGES, FILL_KEYS = 4096, 1 << 18


def config(deployment: Deployment) -> dict[str, Any]:
    sizes = {key: getattr(deployment.model, key) for key in (*MLA_KEYS, "qk_nope_head_dim", "v_head_dim")}
    if deployment.model.index_topk:
        sizes |= {key: getattr(deployment.model, key) for key in ("index_topk", "index_n_heads")}
        sizes["indexer_rope_interleave"] = True
    return {**sizes, "rope_theta": THETA, "rms_norm_eps": EPS}


def checkpoint(deployment: Deployment, device: str) -> dict[str, Tensor]:
    """Each projection keeps its input's size, so that scores are near 1 and the softmax is not flat."""
    model, sizes, dtype = deployment.model, deployment.projections, DTYPES[deployment.dtype]
    matrices = {"kv_a_proj_with_mqa": (MLA.width, model.hidden_size), "kv_b_proj": sizes["kv_b"], "o_proj": sizes["o"]}
    norms = {"kv_a_layernorm": MLA.latent}
    if model.q_lora_rank:
        matrices |= {"q_a_proj": (model.q_lora_rank, model.hidden_size), "q_b_proj": sizes["q_b"]}
        norms["q_a_layernorm"] = model.q_lora_rank
    else:
        matrices["q_proj"] = sizes["q_b"]
    wide: dict[str, tuple[int, int]] = {}  # never e4m3 in the layer
    if model.index_topk:
        rows, columns = deployment.index_projections["index_kw"]
        wide = {"indexer.wk": (INDEX.width, columns), "indexer.weights_proj": (rows - INDEX.width, columns)}
        matrices["indexer.wq_b"], norms["indexer.k_norm"] = deployment.index_projections["index_q"], INDEX.width
    weights = {f"{name}.weight": torch.rand(width, device=device).add_(0.5).to(dtype) for name, width in norms.items()}
    for name, (n, k) in (matrices | wide).items():
        if deployment.fp8_weights and name not in wide:
            made = product_inputs(
                {"m": 1, "n": n, "k": k, "dtype": deployment.dtype, "x_dtype": deployment.dtype}, device
            )
            weights[f"{name}.weight"], weights[f"{name}.weight_scale_inv"] = made["weight"], made["weight_scale"]
        else:
            weights[f"{name}.weight"] = torch.randn(n, k, dtype=dtype, device=device).mul_(k**-0.5)
    if model.index_topk:
        weights["indexer.k_norm.bias"] = torch.randn(INDEX.width, dtype=dtype, device=device).mul_(0.1)
    return weights


def _cache_row(call: LayerCall) -> tuple[int, torch.dtype]:
    if call.is_sparse and call.deployment.fp8_cache:
        return MLA_SCALED.row, torch.uint8
    return MLA.width, DTYPES[call.deployment.kv_dtype]


def key_bytes(call: LayerCall) -> int:
    width, dtype = _cache_row(call)
    return width * dtype.itemsize


def input_bytes(call: LayerCall, keys: int) -> int:
    """Of the hidden states and the cached rows, and of a sparse layer's selection and indexer's keys."""
    model, per_key = call.deployment.model, key_bytes(call) + call.is_sparse * INDEX.row
    return call.batch * call.q_len * (2 * model.hidden_size + 4 * (model.index_topk or 0)) + keys * per_key


def inputs(call: LayerCall, device: str, lengths: Sequence[int] = ()) -> Tensors:
    """The arguments of the layer, with shuffled pages. Without `lengths`, each sequence has the call's."""
    own, (batch, q_len, kv_len) = call.deployment, (call.batch, call.q_len, call.kv_len)
    normal = functools.partial(torch.randn, dtype=DTYPES[own.dtype], device=device)
    seq_lens = torch.tensor(lengths or [kv_len] * batch, dtype=torch.int32, device=device)
    used = torch.arange(0, kv_len, own.page_size, device=device) < seq_lens[:, None]
    pages, (width, dtype) = int(used.sum()), _cache_row(call)
    kv_cache = torch.empty(pages, own.page_size, width, dtype=dtype, device=device)
    for part in kv_cache.split(FILL_PAGES):
        part.copy_(as_cached(normal(*part.shape[:2], MLA.width), kv_cache))
    tensors = {
        "hidden": normal(batch * q_len, own.model.hidden_size),
        "kv_cache": kv_cache,
        "block_table": used.int().masked_scatter_(used, torch.randperm(pages, dtype=torch.int32, device=device)),
        "cu_seqlens": torch.arange(batch + 1, dtype=torch.int32, device=device) * q_len,
        "seq_lens": seq_lens,
        "max_seqlen_q": q_len,
        "max_seq_len": kv_len,
    }
    if topk := own.model.index_topk:
        index_cache = torch.empty(pages, own.page_size * INDEX.row, dtype=torch.uint8, device=device)
        for slots in torch.arange(pages * own.page_size, device=device).split(FILL_KEYS):
            write_index_keys(index_cache, slots, normal(len(slots), INDEX.width))
        tensors |= {"index_cache": index_cache, "selection": seq_lens.new_empty(batch * q_len, topk)}
    return tensors
