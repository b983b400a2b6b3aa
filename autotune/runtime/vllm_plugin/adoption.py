"""Takes over an attention module as vLLM builds it. Its weights, their names and its caches stay vLLM's.

The *owner* of the projections is the wrapper around an MLAAttention, or for DeepSeek-V3.2 and GLM-5 that module itself.
"""

import copy
import functools
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.fp8 import Fp8LinearMethod
from vllm.models.common.ops.sequence_parallel import sp_all_gather
from vllm.utils.torch_utils import _encode_layer_name

from . import NAME
from .backend import Impl, SparseBackend
from .refusals import refusal
from .serving import Serving, projections


@functools.cache
def watch() -> None:
    """torch calls the hook whenever a module becomes part of another. So no class of vLLM's has to be replaced."""
    torch.nn.modules.module.register_module_module_registration_hook(_adopt)


def _adopt(parent: Any, _: str, attention: Any) -> None:
    if not isinstance(getattr(attention, "impl", None), Impl) or "forward_impl" in vars(attention):
        return
    engine, owner = get_current_vllm_config(), attention if hasattr(attention, "o_proj") else parent
    if reason := refusal(engine):  # vLLM remembers a choice that it made for an earlier engine of this process
        raise ValueError(f"{NAME} cannot serve this engine: {reason}")
    if not (forward := FORWARDS.get(type(owner).__name__)) or getattr(owner, "g_proj", None):
        raise ValueError(f"{NAME} cannot serve {type(owner).__name__}. Leave out --attention-backend.")
    for linear in projections(owner).values():
        _keep_as_loaded(linear)
    if attention.use_sparse and attention.kv_cache_dtype.startswith("fp8"):
        attention.kv_cache_dtype = engine.cache_config.cache_dtype = "fp8_ds_mla"  # as under FLASHMLA_SPARSE
    if attention.indexer:
        attention.indexer.k_cache.get_attn_backend = lambda: SparseBackend
    serving = Serving(owner, attention, engine)
    attention.process_weights_after_loading, attention.forward_impl = serving.load, serving.attend
    owner.forward = MethodType(forward, owner)


def _keep_as_loaded(linear: Any) -> None:
    """vLLM would round or repack the weight for a kernel of its own, and compile that kernel."""
    method = linear.quant_method
    if not (isinstance(method, UnquantizedLinearMethod) or (type(method) is Fp8LinearMethod and method.block_quant)):
        raise ValueError(
            f"{NAME} needs 16-bit or block-fp8 weights, and {linear.prefix} has {type(method).__name__}. "
            "Leave out --attention-backend."
        )
    linear.quant_method = copy.copy(method)
    linear.quant_method.process_weights_after_loading = lambda layer: None


def _through_operator(attention: Any, hidden: Tensor) -> Tensor:
    """vLLM's operator calls `forward_impl`. It already splits piecewise graphs, and serves KV connectors."""
    out, name = torch.empty_like(hidden), _encode_layer_name(attention.layer_name)
    torch.ops.vllm.unified_mla_attention_with_output(hidden, hidden, hidden, out, name)
    return out


def _wrapper_forward(
    self: Any, positions: Tensor, hidden_states: Tensor, llama_4_scaling: None = None, skip_o_proj: bool = False
) -> Tensor:
    if llama_4_scaling is not None or skip_o_proj:
        raise ValueError(f"{NAME} cannot scale queries or skip o_proj. Leave out --attention-backend.")
    out: Tensor = _through_operator(self.mla_attn, hidden_states)
    if self.o_proj.reduce_results and self.o_proj.tp_size > 1:
        out = tensor_model_parallel_all_reduce(out)
    return out


def _sparse_forward(self: Any, positions: Tensor, hidden_states: Tensor) -> Tensor:
    """Under sequence parallelism each rank brings some of the tokens. The caller adds up the ranks' outputs."""
    if self.sequence_parallel_moe or len(hidden_states) < len(positions):
        hidden_states = sp_all_gather(hidden_states)[: len(positions)]
    return _through_operator(self, hidden_states)


FORWARDS: dict[str, Any] = {
    "MultiHeadLatentAttentionWrapper": _wrapper_forward,
    "DeepseekV32Attention": _sparse_forward,
}
