"""The peer of topk_indices. SGLang ships it as a header, which nvcc builds at the first call."""

import functools
import importlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...runtime.cache.layout import PAGE_SIZE, TOP_K
from . import PeerCall

FLAGS = ["-std=c++20", "-O3", "--expt-relaxed-constexpr", "-Xptxas=--split-compile=0", "-DSGL_CUDA_ARCH=900"]


def _module(folder: Path, header: str, functions: Mapping[str, str], defines: Mapping[str, int]) -> Any:
    os.environ.setdefault("TVM_FFI_CUDA_ARCH_LIST", "9.0a")
    exports = "".join(f"TVM_FFI_DLL_EXPORT_TYPED_FUNC({name}, ({function}));" for name, function in functions.items())
    return importlib.import_module("tvm_ffi.cpp").load_inline(
        f"tilefit_{Path(header).stem}",
        cuda_sources=f"#include <{header}>\nnamespace sglang {{ {exports} }}",
        extra_include_paths=[str(folder / "include"), str(folder / "csrc")],
        extra_cuda_cflags=[*FLAGS, *(f"-D{name}={value}" for name, value in defines.items())],
    )


@functools.cache
def _kernels(library: Any) -> Any:
    folder = Path(library.__path__[0], "kernels", "jit")
    clusters = _module(folder, "occupancy/cluster_probe.cuh", {"clusters": "get_max_active_clusters"}, {}).clusters
    limits = {"SGL_TOPK_V2_MAX_C8_OCC2": clusters(8, 2), "SGL_TOPK_V2_MAX_C16_OCC1": clusters(16, 1)}
    functions = {name: f"TopKKernel<true>::{name}" for name in ("plan", "transform_paged")}
    return _module(folder, "deepseek_v4/topk_v2.cuh", functions, {"SGL_TOPK_MODE": 1, **limits})


def sglang(
    library: Any, logits: Tensor, ends: Tensor, k: int, block_table: Tensor | None = None, **_: Any
) -> PeerCall | None:
    """Its picks come in no fixed order. The call also takes other scores of the same shape."""
    if k > TOP_K or torch.cuda.get_device_capability() != (9, 0):
        return None
    kernels, plan, out = _kernels(library), ends.new_zeros(len(ends) + 1, 2), ends.new_empty(len(ends), k)
    kernels.plan(ends, plan, -1)

    def call(scores: Tensor = logits) -> Tensor:
        kernels.transform_paged(scores, ends, block_table, out, PAGE_SIZE, plan, None)
        return out

    return call
