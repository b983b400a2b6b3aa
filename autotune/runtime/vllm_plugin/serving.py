"""One attention module of vLLM, run as an MLALayer on vLLM's own weights and caches."""

import functools
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention.attention import set_default_quant_scales, should_load_quant_weights
from vllm.model_executor.models.utils import extract_layer_index
from vllm.v1.attention.backend import max_decode_query_len
from vllm.v1.worker.workspace import current_workspace_manager

from . import NAME, package
from .backend import PAGE_SIZE, Step
from .model_config import layer_config

FUSED = "fused_qkv_a_proj"
LINEARS = (FUSED, "kv_a_proj_with_mqa", "q_proj", "q_b_proj", "kv_b_proj", "o_proj")
BLOCK = 128  # rows of a weight that share a scale
# With few heads the layer would expand more rows at once, which takes memory from the cache and gains nothing.
FEW_HEADS, THEIR_CHUNK = 16, 32768

_known_scratch_bytes: dict[tuple[Any, ...], int] = {}  # most layers of a model need the same


def projections(owner: Any) -> dict[str, Any]:
    """The linear layers whose weights are used where they lie."""
    found = {name: getattr(owner, name, None) for name in LINEARS} | {
        "indexer.wq_b": owner.indexer and owner.indexer.wq_b
    }
    return {name: linear for name, linear in found.items() if linear}


def _join_query_matrices(owner: Any) -> None:
    """Moves wq_b on top of q_b_proj, so that a decode step takes both in one product. They stay vLLM's parameters."""
    for part in ("weight", "weight_scale_inv"):
        top, bottom = (getattr(linear, part, None) for linear in (owner.indexer.wq_b, owner.q_b_proj))
        if top is not None and bottom is not None and top.dtype == bottom.dtype:
            top.data, bottom.data = torch.cat([top.data, bottom.data]).tensor_split([len(top)])


def _shard(owner: Any) -> dict[str, Tensor]:
    """By a checkpoint's names."""
    modules = projections(owner) | {name: getattr(owner, name) for name in ("q_a_layernorm", "kv_a_layernorm")}
    modules["indexer.k_norm"] = owner.indexer and owner.indexer.k_norm
    tensors = {name: one for key, module in modules.items() if module for name, one in module.named_parameters(key)}
    for part, rows in (("weight", 1), ("weight_scale_inv", BLOCK)):
        if (fused := tensors.pop(f"{FUSED}.{part}", None)) is not None:
            parts = fused.data.tensor_split([owner.q_lora_rank // rows])
            tensors[f"q_a_proj.{part}"], tensors[f"kv_a_proj_with_mqa.{part}"] = parts
    if indexer := owner.indexer:
        indexer.process_weights_after_loading()  # it fills the fused matrix
        parts = indexer.wk_weights_proj.weight.tensor_split([indexer.head_dim])
        tensors["indexer.wk.weight"], tensors["indexer.weights_proj.weight"] = parts
    return {name: tensor.data for name, tensor in tensors.items()}


class Serving:
    """It is no torch module, so the layer's buffers stay out of the model's state and of its reloading."""

    def __init__(self, owner: Any, attention: Any, engine: VllmConfig) -> None:
        self.owner, self.attention, self.engine = owner, attention, engine
        self.layer: Any = None
        self._has_checked_pages = False

    def load(self) -> None:
        """After each load of the weights. A later one refills the layer in place, so that captured graphs follow."""
        attention, config = self.attention, layer_config(self.engine)
        if not should_load_quant_weights(getattr(attention, "quant_method", None)):
            set_default_quant_scales(attention)  # dummy weights overwrite them
        if self.owner.indexer and not self.layer:
            _join_query_matrices(self.owner)
        layer = package.MLALayer.from_shard(
            config,
            _shard(self.owner),
            tp=config["num_attention_heads"] // attention.num_heads,
            dtype=attention.act_dtype,
            layer_idx=extract_layer_index(attention.layer_name),
            hadamard=False,
        )
        if self.layer:
            self.layer.load_state_dict(layer.state_dict())
        else:
            self.layer = layer
            package.preload(self.owner.o_proj.weight.device)

    def attend(
        self,
        hidden: Tensor,
        _latent: Tensor,
        _rope: Tensor,
        kv_cache: Tensor,
        step: Step | None,
        output: Tensor,
        **_: Any,
    ) -> None:
        """It has the arguments of MLAAttention.forward_impl. Rows past the batch are padding, and get zeros."""
        scratch = self._scratch(step)
        if step is None:  # the run by which vLLM sizes its cache, which now counts the scratch
            output.zero_()
            return
        if self.layer.sparse:
            extras = self._sparse_arguments(len(hidden), step)
        else:
            extras = {"kv_scale": self.attention._k_scale} if kv_cache.itemsize == 1 else {}
        tables = step.block_table, step.query_start_loc, step.seq_lens
        memory = dict(out=output, scratch=scratch, chunk_size=self._chunk_size)
        self.layer.forward(hidden, kv_cache, *tables, **step.bounds, **extras, **memory)

    def _scratch(self, step: Step | None) -> Tensor:
        """A view takes the host several microseconds, so a step's layers share one once the workspace cannot move."""
        if step and step.scratch is not None and step.scratch.numel() >= self._scratch_bytes:
            return step.scratch
        workspace = current_workspace_manager()
        scratch: Tensor = workspace.get_simultaneous(((self._scratch_bytes,), torch.uint8))[0]
        if step and workspace.is_locked():
            step.scratch = scratch
        return scratch

    def _sparse_arguments(self, tokens: int, step: Step) -> dict[str, Any]:
        """vLLM's shared buffer holds the selection. A draft layer is given the model's, and told when to reuse it.

        A decode step would take a launch to fill it, so it does that only for a later layer.
        """
        if not self._has_checked_pages:
            self._require_shared_pages()
        owner = self.owner
        if step.bounds["max_seqlen_q"] == 1 and not (self.layer.sparse.may_share or self.engine.speculative_config):
            return {"index_cache": owner.indexer.k_cache.kv_cache}
        selection = getattr(owner, "topk_indices_buffer", self.attention.impl.topk_indices_buffer)[:tokens]
        if owner.indexer and not owner.skip_topk:
            return {"selection": selection, "index_cache": owner.indexer.k_cache.kv_cache}
        return {"selection": selection, "reuse_selection": True}

    def _require_shared_pages(self) -> None:
        """One table serves both caches, and a selection holds slots. Each group of caches has its own slot mapping."""
        steps = get_forward_context().attn_metadata.values()
        if len({step.slot_mapping.data_ptr() for step in steps if isinstance(step, Step)}) > 1:
            raise ValueError(
                f"{NAME} needs all the caches of a sparse model in one group. Add --disable-hybrid-kv-cache-manager."
            )
        self._has_checked_pages = True

    @functools.cached_property
    def _chunk_size(self) -> int | None:
        return THEIR_CHUNK if self.attention.num_heads <= FEW_HEADS and not self.layer.sparse else None

    @functools.cached_property
    def _scratch_bytes(self) -> int:
        """For the largest call. Allocations of each call's own size would pile up in torch's cache."""
        engine, is_fp8 = self.engine, self.attention.kv_cache_dtype.startswith("fp8")
        limits = dict(
            tokens=engine.scheduler_config.max_num_batched_tokens,
            batch=engine.scheduler_config.max_num_seqs,
            max_seq_len=engine.model_config.max_model_len,
            kv_dtype=torch.uint8 if is_fp8 else None,
            page_size=PAGE_SIZE,
            decode_seqlen_q=max_decode_query_len(engine),
            chunk_size=self._chunk_size,
        )
        key = *limits.values(), *((name, one.shape, one.dtype) for name, one in self.layer.named_buffers())
        if key not in _known_scratch_bytes:
            _known_scratch_bytes[key] = self.layer.scratch_bytes(**limits)
        return _known_scratch_bytes[key]
