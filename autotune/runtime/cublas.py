"""Products by the cuBLAS that torch has loaded. They sum in float32, whatever torch's own settings say."""

import ctypes
import functools
import os
import weakref
from collections.abc import Callable
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

import torch

from .declare import Product
from .driver import beside_a_capture
from .plans import Unfit
from .views import ALIGNMENT

Multiply = Callable[[int, int, int, int], None]  # takes a stream, and the addresses of x, weight and out

# From library_types.h, cublas_api.h and cublasLt.h.
DATA_TYPES = {"fp32": 0, "fp16": 2, "bf16": 14}
COMPUTE_32F, OP_T, STATUS_NOT_SUPPORTED = 68, 1, 15
DESC_TRANSA = 3
DEFAULT_TENSOR_OP, DEFAULT_MATH, DISALLOW_REDUCED_PRECISION_REDUCTION = 99, 0, 16
PREF_MAX_WORKSPACE_BYTES, PREF_REDUCTION_SCHEME_MASK, PREF_MIN_ALIGNMENTS = 1, 3, (5, 6, 7, 8)
REDUCTION_SCHEME_COMPUTE_TYPE = 2

WORKSPACE_BYTES = 32 << 20  # what torch offers on Hopper, so that the heuristic chooses as it does for torch.mm
# So little holds only a count of tiles. Clearing it is a launch, and the kernel is as fast without it.
COUNTER_BYTES = 16


class Heuristic(ctypes.Structure):
    _fields_ = (
        ("algorithm", c_uint64 * 8),
        ("workspace_bytes", c_size_t),
        ("state", c_int),
        ("waves", c_float),
        ("reserved", c_int * 4),
    )


@functools.cache
def _library(name: str) -> Any:
    """None for a torch that was linked in another way."""
    try:
        library = ctypes.CDLL(f"lib{name}.so.{str(torch.version.cuda).partition('.')[0]}", os.RTLD_NOLOAD)
    except OSError:
        return None
    getattr(library, f"{name}GetStatusName").restype = ctypes.c_char_p
    return library


def _check(status: int, name: str) -> None:
    if status:
        raise RuntimeError(f"{name} failed with {_library('cublas').cublasGetStatusName(status).decode()}")


def require_multipliable(product: Product) -> None:
    if not (_library("cublas") and _library("cublasLt")):
        raise Unfit("torch has not loaded cuBLAS", "a torch that loads cuBLAS as a shared library")
    rows = zip((product.k, product.k if product.k_major else product.n, product.n), product.strides, strict=True)
    if not (all(row <= stride < 2**31 for row, stride in rows) and product.m < 2**31 and product.batch < 2**31):
        raise Unfit("cuBLAS cannot step over these rows", "rows that do not overlap, and sizes that fit 32 bits")


def multiplier(index: int, *fields: Any) -> Multiply:
    """It owns its arguments, so it belongs to one thread. cuBLASLt is planned once, so it serves wherever it can."""
    product = Product(*fields)
    with torch.cuda.device(index), beside_a_capture():
        handle = c_void_p(torch.cuda.current_blas_handle())  # which starts cuBLAS, and is a cuBLASLt handle too
    return (not product.batch_strides and Planned(product, handle).multiply) or _unplanned(product)


def _unplanned(product: Product) -> Multiply:
    """torch's handle has the current stream, and a workspace for it. cuBLAS is column-major: out^T = weight^T @ x^T."""
    library, dtype, handle = _library("cublas"), DATA_TYPES[product.dtype], c_void_p()
    places = x_at, weight_at, out_at = c_void_p(), c_void_p(), c_void_p()
    x, weight, out = (
        (place, dtype, product.strides[i], *map(c_int64, product.batch_strides[i : i + 1]))
        for i, place in enumerate(places)
    )
    name, batch = ("cublasGemmStridedBatchedEx", [product.batch]) if product.batch_strides else ("cublasGemmEx", [])
    gemm = functools.partial(
        getattr(library, name), handle, OP_T if product.k_major else 0, 0, product.n, product.m, product.k,
        byref(c_float(1)), *weight, *x, byref(c_float(0)), *out, *batch, COMPUTE_32F, DEFAULT_TENSOR_OP,
    )  # fmt: skip

    def multiply(stream: int, *addresses: int) -> None:
        x_at.value, weight_at.value, out_at.value = addresses
        handle.value = torch._C._cuda_getCurrentBlasHandle()
        library.cublasSetMathMode(handle, DISALLOW_REDUCED_PRECISION_REDUCTION)
        status = gemm()
        library.cublasSetMathMode(handle, DEFAULT_MATH)
        _check(status, name)

    return multiply


class Planned:
    """`multiply` is None where the best algorithm needs a workspace."""

    def __init__(self, product: Product, handle: c_void_p) -> None:
        self._library, self._choice = _library("cublasLt"), Heuristic()
        (dtype, m, n, k, k_major, strides, *_), operation = product, self._create("MatmulDesc", COMPUTE_32F, 0)
        self._set("MatmulDesc", operation, DESC_TRANSA, c_int(OP_T if k_major else 0))
        tokens, weights, outputs = (
            self._create("MatrixLayout", DATA_TYPES[dtype], *map(c_uint64, sizes), c_int64(stride))
            for sizes, stride in zip([(k, m), (k, n) if k_major else (n, k), (n, m)], strides, strict=True)
        )
        problem = handle, operation, weights, tokens, outputs, outputs
        self._is_usable = self._choose(WORKSPACE_BYTES, *problem)
        if self._is_usable and 0 < self._choice.workspace_bytes <= COUNTER_BYTES:
            self._is_usable = self._choose(0, *problem)
        self._places = x, weight, out, stream = c_void_p(), c_void_p(), c_void_p(), c_void_p()
        self._matmul = functools.partial(
            self._library.cublasLtMatmul, handle, operation, byref(c_float(1)), weight, weights, x, tokens,
            byref(c_float(0)), out, outputs, out, outputs, byref(self._choice), None, c_size_t(0), stream,
        )  # fmt: skip

    @property
    def multiply(self) -> Multiply | None:
        return self._multiply if self._is_usable and not self._choice.workspace_bytes else None

    def _multiply(self, on: int, *addresses: int) -> None:
        x, weight, out, stream = self._places
        (x.value, weight.value, out.value), stream.value = addresses, on
        if status := self._matmul():
            _check(status, "cublasLtMatmul")

    def _choose(self, workspace_bytes: int, *problem: c_void_p) -> bool:
        """Whether the heuristic has an algorithm that keeps every sum in float32."""
        kind = "MatmulPreference"
        preference, found = self._create(kind), c_int()
        self._set(kind, preference, PREF_MAX_WORKSPACE_BYTES, c_uint64(workspace_bytes))
        self._set(kind, preference, PREF_REDUCTION_SCHEME_MASK, c_uint32(REDUCTION_SCHEME_COMPUTE_TYPE))
        for attribute in PREF_MIN_ALIGNMENTS:
            self._set(kind, preference, attribute, c_uint32(ALIGNMENT))
        status = self._library.cublasLtMatmulAlgoGetHeuristic(
            *problem, preference, 1, byref(self._choice), byref(found)
        )
        if status != STATUS_NOT_SUPPORTED:
            _check(status, "cublasLtMatmulAlgoGetHeuristic")
        return bool(found.value) and not (status or self._choice.state)

    def _create(self, kind: str, *arguments: Any) -> c_void_p:
        descriptor = c_void_p()
        _call(f"{kind}Create", byref(descriptor), *arguments)
        weakref.finalize(self, _call, f"{kind}Destroy", descriptor).atexit = False  # an exit handler may still call
        return descriptor

    def _set(self, kind: str, descriptor: c_void_p, attribute: int, value: Any) -> None:
        _call(f"{kind}SetAttribute", descriptor, attribute, byref(value), c_size_t(ctypes.sizeof(value)))


def _call(name: str, *arguments: Any) -> None:
    _check(getattr(_library("cublasLt"), f"cublasLt{name}")(*arguments), f"cublasLt{name}")
