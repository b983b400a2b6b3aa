"""The cuBLAS calls. On the CPU the descriptors are the library's own, and a column-major product reads them back."""

import contextlib
import ctypes
import gc
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_void_p

import pytest
import torch

from autotune.runtime import cublas
from autotune.runtime.declare import Product
from autotune.runtime.plans import Unfit
from autotune.runtime.tensors import DTYPE_NAMES
from tests.runtime.fake_driver import untyped

LIBRARY, PLAIN = cublas._library("cublasLt"), cublas._library("cublas")
HANDLE, STREAM = 1 << 40, 3 << 40

pytestmark = pytest.mark.skipif(LIBRARY is None, reason="this torch has no cuBLASLt")


def read(kind, descriptor, attribute, ctype):
    value, getter = ctype(), getattr(LIBRARY, f"cublasLt{kind}GetAttribute")
    assert not getter(c_void_p(descriptor), attribute, byref(value), c_size_t(ctypes.sizeof(value)), byref(c_size_t()))
    return value.value


def column_major(address, dtype, stride, rows, columns):
    memory = (ctypes.c_uint16 * ((columns - 1) * stride + rows)).from_address(address)
    dtype = {2: torch.float16, 14: torch.bfloat16}[dtype]
    return torch.frombuffer(memory, dtype=dtype).as_strided((rows, columns), (1, stride))


def matrix(address, layout):
    rows, columns, stride = (read("MatrixLayout", layout, attribute, c_int64) for attribute in (2, 3, 4))
    return column_major(address, read("MatrixLayout", layout, 0, c_int), stride, rows, columns)


class CpuLibrary:
    def __init__(self):
        self.workspace_bytes, self.found, self.status, self.products, self.destroyed = 0, 1, 0, [], []
        self.cublasLtMatmul = ctypes.CFUNCTYPE(c_int, *[c_void_p] * 14, c_size_t, c_void_p)(self.multiply)
        head, one, self.modes = (c_void_p, *[c_int] * 5, c_void_p), (c_void_p, c_int, c_int), [0]
        self.cublasGemmEx = untyped(self.gemm, *head, *one, *one, c_void_p, *one, c_int, c_int)
        one = *one, c_int64
        self.cublasGemmStridedBatchedEx = untyped(self.gemm, *head, *one, *one, c_void_p, *one, *[c_int] * 3)
        self.cublasSetMathMode = lambda handle, mode: self.modes.append(mode)

    def gemm(self, handle, turn_a, turn_b, m, n, k, alpha, *rest):
        """The batched call has a step after each matrix, and then their number."""
        width = 3 + (len(rest) > 12)
        a, b, (beta,), c = rest[:width], rest[width : 2 * width], rest[2 * width :][:1], rest[2 * width + 1 :][:width]
        assert (turn_b, rest[-2], self.modes[-1], *(c_float.from_address(f).value for f in (alpha, beta))) == (
            0,
            68,
            16,
            1,
            0,
        )
        for i in range(rest[-3] if width > 3 else 1):
            left, right, out = (
                column_major(side[0] + 2 * i * side[-1], *side[1:3], *sizes)
                for side, sizes in ((a, (k, m) if turn_a else (m, k)), (b, (k, n)), (c, (m, n)))
            )
            out.copy_((left.T if turn_a else left).float() @ right.float())
        self.products.append((handle, "unplanned"))
        return self.status

    def __getattr__(self, name):
        self.destroyed += [name] * name.endswith("Destroy")
        return getattr(LIBRARY if name.startswith("cublasLt") else PLAIN, name)

    def cublasLtMatmulAlgoGetHeuristic(self, *arguments):
        *_, preference, _, choice, found = arguments
        offered = read("MatmulPreference", preference.value, cublas.PREF_MAX_WORKSPACE_BYTES, c_int64)
        choice._obj.workspace_bytes, found._obj.value = min(self.workspace_bytes, offered), self.found
        return 0

    def multiply(self, handle, product, alpha, a, a_layout, b, b_layout, beta, c, c_layout, d, d_layout, *rest):
        pairs = zip((matrix(a, a_layout), matrix(b, b_layout)), (3, 4), strict=True)
        a, b = (side.T if read("MatmulDesc", product, transpose, c_int) else side for side, transpose in pairs)
        alpha, beta = (c_float.from_address(factor).value for factor in (alpha, beta))
        matrix(d, d_layout).copy_(alpha * a.float() @ b.float() + beta * matrix(c, c_layout))
        self.products.append((handle, rest[-1]))
        return self.status


@pytest.fixture
def library(monkeypatch):
    library = CpuLibrary()
    monkeypatch.setattr(cublas, "_library", lambda name: library)
    monkeypatch.setattr(cublas, "beside_a_capture", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "device", lambda index: contextlib.nullcontext())
    monkeypatch.setattr(torch.cuda, "current_blas_handle", lambda: HANDLE)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentBlasHandle", lambda: HANDLE + 1)
    return library


def slices(dtype=torch.bfloat16, device="cpu", m=5, n=24, k=16):
    """Small whole numbers, so that every sum is exact."""
    x, weight, out = (torch.randint(-2, 3, size, device=device) for size in ((m, k + 8), (n, k + 16), (m, n + 24)))
    return x.to(dtype)[:, :k], weight.to(dtype)[:, 8 : 8 + k], out.to(dtype)[:, :n]


def product_of(x, weight, out):
    strides = tuple(tensor.stride(0) for tensor in (x, weight, out))
    return Product(DTYPE_NAMES[x.dtype], len(x), len(weight), x.shape[1], True, strides)


def bound(*tensors):
    return cublas.multiplier(0, *product_of(*tensors))


def assert_multiplies(multiply, x, weight, out, stream=0):
    multiply(stream, x.data_ptr(), weight.data_ptr(), out.data_ptr())
    assert torch.equal(out, (x.double() @ weight.double().mT).to(x.dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_each_call_uses_its_own_tensors_and_stream(library, dtype):
    first, second = slices(dtype), slices(dtype)
    multiply = bound(*first)

    assert_multiplies(multiply, *first, STREAM)
    assert_multiplies(multiply, *second, STREAM + 1)

    assert library.products == [(HANDLE, STREAM), (HANDLE, STREAM + 1)]


@pytest.mark.parametrize(("workspace_bytes", "found"), [(61456, 1), (0, 0)])
def test_torchs_handle_serves_what_needs_a_workspace_or_has_no_algorithm(library, workspace_bytes, found):
    library.workspace_bytes, library.found, tensors = workspace_bytes, found, slices()

    assert_multiplies(bound(*tensors), *tensors)

    assert (library.products, library.modes) == ([(HANDLE + 1, "unplanned")], [0, 16, 0])


def test_a_product_that_would_only_count_its_tiles_is_planned_with_no_workspace(library):
    library.workspace_bytes, tensors = 4, slices()

    assert_multiplies(bound(*tensors), *tensors, STREAM)

    assert library.products == [(HANDLE, STREAM)]


@pytest.mark.parametrize("k_major", [False, True])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_each_head_has_its_own_product(request, k_major, device):
    if device == "cpu":
        request.getfixturevalue("library")
    sizes = (5, 3, 24), (3, 48, 40), (5, 3, 40)
    x, rows, out = (torch.randint(-2, 3, size, device=device).half() for size in sizes)
    x, weight, out = (
        x[..., :16].transpose(0, 1),
        rows[:, :32, :16] if k_major else rows[:, :16, :32].mT,
        out[..., :32].transpose(0, 1),
    )
    multiply = cublas.multiplier(0, *Product("fp16", 5, 32, 16, k_major, (72, 40, 120), 3, (24, 48 * 40, 40)))

    assert_multiplies(multiply, x, weight, out)


@pytest.mark.parametrize("changes", [{"strides": (0, 16, 24)}, {"strides": (16, 16, 2**31)}, {"m": 2**31}])
def test_another_kernel_must_serve_rows_that_cublas_cannot_step_over(changes):
    cublas.require_multipliable(product := product_of(*slices()))
    with pytest.raises(Unfit):
        cublas.require_multipliable(product._replace(**changes))


def test_a_failure_is_raised_by_name(library):
    library.status, tensors = 13, slices()

    with pytest.raises(RuntimeError, match="cublasLtMatmul failed with CUBLAS_STATUS_EXECUTION_FAILED"):
        assert_multiplies(bound(*tensors), *tensors)


def test_descriptors_live_as_long_as_the_call(library):
    multiply = bound(*slices())
    gc.collect()
    library.destroyed.clear()

    del multiply

    assert len(library.destroyed) == 5


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("m", "n", "k"), [(1, 8, 8), (5, 24, 4096), (640, 2112, 512), (4099, 576, 64)])
def test_slices_are_multiplied_on_the_gpu(dtype, m, n, k):
    tensors = slices(dtype, "cuda", m, n, k)

    assert_multiplies(bound(*tensors), *tensors)
