"""The cuBLAS call. It goes straight to the cuBLASLt that torch has loaded, as torch.mm plans afresh on every call."""

import ctypes
import functools
import os
import weakref
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

import torch
from torch import Tensor

from ..plans import Run
from ..tensors import ALIGNMENT
from .signature import Call

# From library_types.h, cublas_api.h and cublasLt.h.
DATA_TYPES = {"fp32": 0, "fp16": 2, "bf16": 14}
COMPUTE_32F, OP_T, STATUS_NOT_SUPPORTED = 68, 1, 15
DESC_TRANSA = 3
PREF_MAX_WORKSPACE_BYTES, PREF_REDUCTION_SCHEME_MASK, PREF_MIN_ALIGNMENTS = 1, 3, (5, 6, 7, 8)
REDUCTION_SCHEME_COMPUTE_TYPE = 2

WORKSPACE_BYTES = 32 << 20  # what torch offers on Hopper, so that the heuristic chooses as it does for torch.mm


class Heuristic(ctypes.Structure):
    _fields_ = (
        ("algorithm", c_uint64 * 8),
        ("workspace_bytes", c_size_t),
        ("state", c_int),
        ("waves", c_float),
        ("reserved", c_int * 4),
    )


@functools.cache
def _library() -> Any:
    """None for a torch that was linked in another way."""
    try:
        library = ctypes.CDLL(f"libcublasLt.so.{str(torch.version.cuda).partition('.')[0]}", os.RTLD_NOLOAD)
    except OSError:
        return None
    library.cublasLtGetStatusName.restype = ctypes.c_char_p
    return library


def _check(status: int, name: str) -> None:
    if status:
        raise RuntimeError(f"cublasLt{name} failed with {_library().cublasLtGetStatusName(status).decode()}")


def _call(name: str, *arguments: Any) -> None:
    _check(getattr(_library(), f"cublasLt{name}")(*arguments), name)


def through_torch(x: Tensor, weight: Tensor, out: Tensor) -> None:
    if x.requires_grad or weight.requires_grad or out.requires_grad:
        x, weight, out = x.detach(), weight.detach(), out.detach()
    torch.mm(x, weight.t(), out=out)


class Vendor:
    """One layout's call, planned when it is first run. It owns its arguments, so it belongs to one thread."""

    def __init__(self, call: Call, index: int) -> None:
        self._layout, self._index = call, index
        self._run: Run | None = None
        self.choice = Heuristic()

    def run(self, x: Tensor, weight: Tensor, out: Tensor) -> None:
        if self._run is None:
            self._run = self._plan()
        self._run(x, weight, out)

    def _plan(self) -> Run:
        """An algorithm that needs a workspace is left to torch, which has one for each stream already."""
        call, index = self._layout, self._index
        if not (call.aligned and _library()):
            return through_torch
        handle = c_void_p(torch.cuda.current_blas_handle())  # a cuBLAS handle is a cuBLASLt handle too
        # cuBLAS is column-major, so it sees each tensor transposed, and computes out^T = (weight^T)^T @ x^T.
        product = self._create("MatmulDesc", COMPUTE_32F, DATA_TYPES["fp32"])
        _set("MatmulDesc", product, DESC_TRANSA, c_int(OP_T))
        weights = self._matrix(call.k, call.n, call.weight_stride)
        tokens = self._matrix(call.k, call.m, call.x_stride)
        outputs = self._matrix(call.n, call.m, call.out_stride)
        if not self._choose(handle, product, weights, tokens, outputs, outputs) or self.choice.workspace_bytes:
            return through_torch

        x_at, weight_at, out_at, stream = c_void_p(), c_void_p(), c_void_p(), c_void_p()
        matmul, current_stream = _library().cublasLtMatmul, torch._C._cuda_getCurrentRawStream
        arguments = (
            handle, product, byref(c_float(1)), weight_at, weights, x_at, tokens, byref(c_float(0)),
            out_at, outputs, out_at, outputs, byref(self.choice), None, c_size_t(0), stream,
        )  # fmt: skip

        def run(x: Tensor, weight: Tensor, out: Tensor) -> None:
            x_at.value, weight_at.value, out_at.value = x.data_ptr(), weight.data_ptr(), out.data_ptr()
            stream.value = current_stream(index)
            if status := matmul(*arguments):
                _check(status, "Matmul")

        return run

    def _choose(self, *problem: c_void_p) -> bool:
        """Whether the heuristic has an algorithm that keeps every sum in float32."""
        kind = "MatmulPreference"
        preference, found = self._create(kind), c_int()
        _set(kind, preference, PREF_MAX_WORKSPACE_BYTES, c_uint64(WORKSPACE_BYTES))
        _set(kind, preference, PREF_REDUCTION_SCHEME_MASK, c_uint32(REDUCTION_SCHEME_COMPUTE_TYPE))
        for attribute in PREF_MIN_ALIGNMENTS:
            _set(kind, preference, attribute, c_uint32(ALIGNMENT))
        status = _library().cublasLtMatmulAlgoGetHeuristic(*problem, preference, 1, byref(self.choice), byref(found))
        if status != STATUS_NOT_SUPPORTED:
            _check(status, "MatmulAlgoGetHeuristic")
        return bool(found.value) and not (status or self.choice.state)

    def _matrix(self, rows: int, columns: int, stride: int) -> c_void_p:
        dtype = DATA_TYPES[self._layout.dtype]
        return self._create("MatrixLayout", dtype, c_uint64(rows), c_uint64(columns), c_int64(stride))

    def _create(self, kind: str, *arguments: Any) -> c_void_p:
        descriptor = c_void_p()
        _call(f"{kind}Create", byref(descriptor), *arguments)
        weakref.finalize(self, _call, f"{kind}Destroy", descriptor).atexit = False  # an exit handler may still call
        return descriptor


def _set(kind: str, descriptor: c_void_p, attribute: int, value: Any) -> None:
    _call(f"{kind}SetAttribute", descriptor, attribute, byref(value), c_size_t(ctypes.sizeof(value)))
