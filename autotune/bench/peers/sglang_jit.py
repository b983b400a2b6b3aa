"""SGLang ships some kernels as headers, which nvcc builds at the first call."""

import importlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

FLAGS = ["-std=c++20", "-O3", "--expt-relaxed-constexpr", "-Xptxas=--split-compile=0", "-DSGL_CUDA_ARCH=900"]


def build(library: Any, header: str, functions: Mapping[str, str], **defines: int) -> Any:
    """A module that has each C++ function under its key. `library` is the package `sglang`."""
    os.environ.setdefault("TVM_FFI_CUDA_ARCH_LIST", "9.0a")
    folder = Path(library.__path__[0], "kernels", "jit")
    exports = "".join(f"TVM_FFI_DLL_EXPORT_TYPED_FUNC({name}, ({function}));" for name, function in functions.items())
    return importlib.import_module("tvm_ffi.cpp").load_inline(
        f"tilefit_{Path(header).stem}",
        cuda_sources=f"#include <{header}>\nnamespace sglang {{ {exports} }}",
        extra_include_paths=[str(folder / "include"), str(folder / "csrc")],
        extra_cuda_cflags=[*FLAGS, *(f"-D{name}={value}" for name, value in defines.items())],
    )
