"""The cuBLASLt call. On the CPU the descriptors are the library's own, and a column-major product reads them back."""

import ctypes
from ctypes import byref, c_float, c_int, c_size_t, c_void_p

import pytest
import torch

from autotune.runtime.qkv_a_gemm import vendor
from autotune.runtime.qkv_a_gemm.function import describe_call

LIBRARY = vendor._library()
HANDLE, STREAM = 1 << 40, 3 << 40

pytestmark = pytest.mark.skipif(LIBRARY is None, reason="this torch has no cuBLASLt")


def read(kind, descriptor, attribute, ctype):
    value, getter = ctype(), getattr(LIBRARY, f"cublasLt{kind}GetAttribute")
    assert not getter(c_void_p(descriptor), attribute, byref(value), c_size_t(ctypes.sizeof(value)), byref(c_size_t()))
    return value.value


def matrix(address, layout):
    dtype = {2: torch.float16, 14: torch.bfloat16}[read("MatrixLayout", layout, 0, c_int)]
    rows, columns, stride = (read("MatrixLayout", layout, attribute, ctypes.c_int64) for attribute in (2, 3, 4))
    memory = (ctypes.c_uint16 * ((columns - 1) * stride + rows)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).as_strided((rows, columns), (1, stride))


class CpuLibrary:
    def __init__(self):
        self.workspace_bytes, self.found, self.status, self.products, self.destroyed = 0, 1, 0, [], []
        self.cublasLtMatmul = ctypes.CFUNCTYPE(c_int, *[c_void_p] * 14, c_size_t, c_void_p)(self.multiply)

    def __getattr__(self, name):
        self.destroyed += [name] * name.endswith("Destroy")
        return getattr(LIBRARY, name)

    def cublasLtMatmulAlgoGetHeuristic(self, *arguments):
        *_, choice, found = arguments
        choice._obj.workspace_bytes, found._obj.value = self.workspace_bytes, self.found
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
    monkeypatch.setattr(vendor, "_library", lambda: library)
    monkeypatch.setattr(torch.cuda, "current_blas_handle", lambda: HANDLE)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: STREAM + len(library.products))
    return library


def slices(dtype=torch.bfloat16, device="cpu", m=5, n=24, k=16):
    """Small whole numbers, so that every sum is exact."""
    x, weight, out = (torch.randint(-2, 3, size, device=device) for size in ((m, k + 8), (n, k + 16), (m, n + 24)))
    return x.to(dtype)[:, :k], weight.to(dtype)[:, 8 : 8 + k], out.to(dtype)[:, :n]


def bound(*tensors):
    return vendor.Vendor(describe_call(*tensors, False), 0)


def assert_multiplies(call, x, weight, out):
    call.run(x, weight, out)
    assert torch.equal(out, (x.double() @ weight.double().T).to(x.dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_each_call_uses_its_own_tensors_and_stream(library, dtype):
    first, second = slices(dtype), slices(dtype)
    call = bound(*first)

    assert_multiplies(call, *first)
    assert_multiplies(call, *second)

    assert library.products == [(HANDLE, STREAM), (HANDLE, STREAM + 1)]


@pytest.mark.parametrize(("workspace_bytes", "found", "k"), [(4, 1, 16), (0, 0, 16), (0, 1, 15)])
def test_torch_serves_what_needs_a_workspace_or_has_no_algorithm(library, workspace_bytes, found, k):
    library.workspace_bytes, library.found, tensors = workspace_bytes, found, slices(k=k)

    assert_multiplies(bound(*tensors), *tensors)

    assert library.products == []


def test_a_failure_is_raised_by_name(library):
    library.status, tensors = 13, slices()

    with pytest.raises(RuntimeError, match="cublasLtMatmul failed with CUBLAS_STATUS_EXECUTION_FAILED"):
        bound(*tensors).run(*tensors)


def test_descriptors_live_as_long_as_the_call(library):
    tensors = slices()
    call = bound(*tensors)
    call.run(*tensors)
    library.destroyed.clear()

    del call

    assert len(library.destroyed) == 5


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("m", "n", "k"), [(1, 8, 8), (5, 24, 4096), (640, 2112, 512), (4099, 576, 64)])
def test_slices_are_multiplied_on_the_gpu(dtype, m, n, k):
    tensors = slices(dtype, "cuda", m, n, k)

    assert_multiplies(bound(*tensors), *tensors)
