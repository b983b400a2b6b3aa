"""The caches that vLLM is to allocate, and what a step's layers need to know of its batch."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention.mla_attention import MLACommonBackend, MLACommonMetadata
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    MLAAttentionImpl,
    MultipleOf,
    max_decode_query_len,
)

from . import NAME, package
from .bounds import Requests, rounded_up

PAGE_SIZE = 64  # that of the tuned rows, and of vLLM's own indexer


@dataclass(kw_only=True)
class Step(MLACommonMetadata):
    """KV connectors tell an MLA cache by the base class."""

    block_table: Tensor
    seq_lens: Tensor
    bounds: dict[str, Any]  # arguments of MLALayer.forward
    scratch: Tensor | None = None  # a view of vLLM's workspace


class Builder(AttentionMetadataBuilder):
    """It launches nothing, and a Step holds only vLLM's own buffers. So a graph follows them with no help."""

    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: VllmConfig, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self.decode_seqlen_q = max_decode_query_len(vllm_config)
        self.is_sparse = bool(getattr(vllm_config.model_config.hf_text_config, "index_topk", None))

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Step:
        package.check_promises()  # no call follows a graph's replay
        batch = common_attn_metadata
        if batch.causal is not True:
            raise ValueError(f"{NAME} has only causal attention. Leave out --attention-backend.")
        counts = np.diff(batch.query_start_loc_cpu.numpy())
        is_decode = counts <= self.decode_seqlen_q
        return Step(
            num_reqs=batch.num_reqs,
            max_query_len=batch.max_query_len,
            max_seq_len=batch.max_seq_len,
            num_actual_tokens=batch.num_actual_tokens,
            query_start_loc=batch.query_start_loc,
            slot_mapping=batch.slot_mapping,
            num_decodes=int(is_decode.sum()),
            num_decode_tokens=int(counts[is_decode].sum()),
            num_prefills=int((~is_decode).sum()),
            block_table=batch.block_table_tensor[: len(counts)],
            seq_lens=batch.seq_lens[: len(counts)],
            bounds=self._bounds(batch, counts, is_decode),
        )

    def update_draft_decode_metadata(self, metadata: Step) -> None:
        """vLLM advances the lengths in place, within the max_seq_len of the first draft step."""

    def _bounds(self, batch: CommonAttentionMetadata, counts: Any, is_decode: Any) -> dict[str, Any]:
        """A graph is captured for decodes alone, with the model's whole length as max_seq_len."""
        longest = max(int(batch.max_seq_len), 1)
        bounds: dict[str, Any] = dict(max_seqlen_q=max(int(batch.max_query_len), 1), max_seq_len=rounded_up(longest))
        if is_decode.all():
            return bounds | {"form": "absorbed"}
        known = batch.seq_lens_cpu_upper_bound
        lengths = np.full(len(counts), longest) if known is None else known.numpy()[: len(counts)]
        requests = Requests(counts, lengths, is_decode)
        return bounds | (requests if self.is_sparse else requests.with_short_chunks()).bounds()


class Impl(MLAAttentionImpl):
    """vLLM needs one for each layer. It is never called, as the plug-in replaces the module around it."""

    supports_pcp = False

    def __init__(
        self, num_heads: int, head_size: int, scale: float, topk_indices_buffer: Tensor | None = None, **_: Any
    ) -> None:
        self.num_heads, self.head_size, self.scale = num_heads, head_size, scale
        self.topk_indices_buffer = topk_indices_buffer

    def forward_mqa(self, *_: Any) -> None:
        raise RuntimeError(f"{NAME} cannot serve this model's attention module. Leave out --attention-backend.")

    def fused_output_quant_supported(self, quant_key: Any) -> bool:
        return False


class SparseImpl(Impl):
    """It leaves `supports_dense_mha_prefill` on, or vLLM would warn that short prefills are slow."""

    is_sparse = True


class DenseBackend(MLACommonBackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3"]

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(16)]

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return PAGE_SIZE

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        """The bounds come from the host's counts."""
        return False


class SparseBackend(DenseBackend):
    """Of the indexer's cache too."""

    supported_kv_cache_dtypes: ClassVar[list[str]] = [*DenseBackend.supported_kv_cache_dtypes, "fp8_ds_mla"]

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return SparseImpl

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [PAGE_SIZE]

    @classmethod
    def is_sparse(cls) -> bool:
        return True
