"""Other libraries' kernels for the same calls. None is a dependency: each is timed only where it is installed."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

PeerCall = Callable[[], Any]  # launches, and gives the main output in the shape that ours has


class Peer(NamedTuple):
    name: str
    package: str  # what pip installs
    # Plans for one set of a problem's tensors, given by keyword. None where the peer does not serve that call.
    # The call holds its plan. Run it once before capturing it, as it may still compile or plan.
    prepare: Callable[..., PeerCall | None]
    module: str

    def missing(self) -> str | None:
        """Why it cannot be imported."""
        try:
            importlib.import_module(self.module)
        except Exception as error:  # one built for another torch, or with no nvcc to call, can raise anything
            if isinstance(error, ModuleNotFoundError) and error.name == self.module.partition(".")[0]:
                return "not installed"
            return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]
        return None


# For each operation: the name, the package, its module, and the function in that operation's file here.
_PEERS = {
    "mla_decode": (
        ("FlashMLA", "sgl-flash-mla", "flash_mla", "flash_mla"),
        ("FlashAttention-3", "sglang-kernel", "sgl_kernel.flash_attn", "flash_attention"),
        ("FlashInfer", "flashinfer-python", "flashinfer", "flashinfer"),
        ("FlashInfer e4m3", "flashinfer-python", "flashinfer", "flashinfer_e4m3"),
    ),
    "mla_prefill": (
        ("FlashAttention-3", "sglang-kernel", "sgl_kernel.flash_attn", "flash_attention"),
        ("FlashAttention-3 packed", "sglang-kernel", "sgl_kernel.flash_attn", "flash_attention_packed"),
        ("FlashInfer", "flashinfer-python", "flashinfer", "flashinfer"),
        ("cuDNN", "torch", "torch.nn.attention", "cudnn"),
    ),
    "sparse_mla": (
        ("FlashMLA", "sgl-flash-mla", "flash_mla", "flash_mla"),
        ("FlashAttention-3", "sglang-kernel", "sgl_kernel.flash_attn", "flash_attention"),
        ("FlashInfer", "flashinfer-python", "flashinfer", "flashinfer"),
    ),
    "indexer_logits": (("DeepGEMM", "sgl-deep-gemm", "deep_gemm", "deep_gemm"),),
    "paged_indexer_logits": (("DeepGEMM", "sgl-deep-gemm", "deep_gemm", "deep_gemm"),),
    "topk_indices": (("SGLang top-k v2", "sglang", "sglang", "sglang"),),
    "fp8_block_gemm": (
        ("DeepGEMM", "sgl-deep-gemm", "deep_gemm", "deep_gemm"),
        ("DeepGEMM after SGLang's quantiser", "sglang-kernel", "sgl_kernel", "quantizer_and_deep_gemm"),
    ),
    "qkv_a_gemm": (
        ("dsv3_fused_a_gemm", "sglang-kernel", "sgl_kernel", "fused_a_gemm"),
        ("FlashInfer tinygemm", "flashinfer-python", "flashinfer.gemm", "tinygemm"),
        ("DeepGEMM", "sgl-deep-gemm", "deep_gemm", "deep_gemm"),
    ),
}


def peers_for(op: str) -> list[Peer]:
    """Imports neither the peers nor torch."""
    return [
        Peer(name, package, functools.partial(_prepare, op, adapter, module), module)
        for name, package, module, adapter in _PEERS.get(op, ())
    ]


def _prepare(op: str, adapter: str, module: str, /, **tensors: Any) -> PeerCall | None:
    prepare = getattr(importlib.import_module(f"{__name__}.{op}"), adapter)
    call: PeerCall | None = prepare(importlib.import_module(module), **tensors)
    return call
