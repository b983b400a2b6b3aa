"""The public function of an emitted package: its dtypes, torch.compile, empty calls and bad arguments."""

import pytest
import torch

from tests.fp8.cases import E4M3
from tests.sparse.test_functions import DEVICES

pytestmark = pytest.mark.filterwarnings("ignore:.* is not tuned for")


def arguments(device="cpu", m=3, n=144, k=272, dtype=torch.bfloat16):
    tensors = {"x": torch.randn(m, k).to(dtype), "weight": torch.randn(n, k).to(E4M3)}
    tensors["weight_scale"] = torch.rand(-(-n // 128), -(-k // 128))
    return {name: tensor.to(device) for name, tensor in tensors.items()}


def both_ways(kernels, x, weight, weight_scale, ue8m0):
    codes, scales = kernels.quantize_fp8(x, ue8m0=ue8m0)
    inside = kernels.fp8_block_gemm(x, weight, weight_scale, ue8m0=ue8m0)
    return inside, kernels.fp8_block_gemm(codes, weight, weight_scale, x_scale=scales)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("ue8m0", [False, True])
def test_quantising_first_gives_the_same_bits_and_both_trace_as_one_graph(kernels, device, ue8m0):
    torch.compiler.reset()
    given, compiled = arguments(device), torch.compile(both_ways, fullgraph=True, backend="eager")

    inside, apart = both_ways(kernels, **given, ue8m0=ue8m0)

    assert inside.dtype == apart.dtype == torch.bfloat16 and torch.equal(inside, apart)
    assert all(torch.equal(out, inside) for out in compiled(kernels, **given, ue8m0=ue8m0))
    assert not torch.equal(inside, kernels.fp8_block_gemm(**given, ue8m0=not ue8m0))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("m", "n", "k"), [(0, 16, 128), (3, 0, 128), (3, 16, 0)])
def test_a_size_of_zero_gives_zeros(kernels, device, m, n, k):
    out = kernels.fp8_block_gemm(**arguments(device, m, n, k, torch.float16))
    assert (out.shape, out.dtype) == ((m, n), torch.float16) and not out.any()


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


CODES = {"x": zeros(3, 272, dtype=E4M3)}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": zeros(3, 272, dtype=torch.float32)}, TypeError, "x must be"),
        ({"x": zeros(1, 3, 272)}, ValueError, "x must have 2 dimensions"),
        ({"x": zeros(272, 3).T}, ValueError, r"Pass x\.contiguous\(\)"),
        ({"weight": zeros(144, 272)}, TypeError, "weight must be torch.float8_e4m3fn"),
        ({"weight": zeros(144, 272, dtype=torch.float8_e5m2)}, TypeError, "weight must be torch.float8_e4m3fn"),
        ({"weight": zeros(272, 144, dtype=E4M3)}, ValueError, r"weight must be \[n, 272\]"),
        ({"weight_scale": 0.5}, TypeError, "weight_scale must be a torch.Tensor"),
        ({"weight_scale": zeros(2, 3)}, TypeError, "weight_scale must be torch.float32"),
        ({"weight_scale": torch.ones(1, 2)}, ValueError, r"weight_scale must be \[2, 3\]"),
        ({"weight_scale": torch.ones(2, 3, device="meta")}, ValueError, "weight_scale must be on the CPU or a CUDA"),
        ({"x_scale": torch.ones(3, 3)}, ValueError, "x_scale is only for 8-bit codes"),
        (CODES, ValueError, "x is torch.float8_e4m3fn, so the call needs x_scale"),
        (CODES | {"x_scale": torch.ones(3, 1)}, ValueError, r"x_scale must be \[3, 3\]"),
        (CODES | {"x_scale": torch.ones(3, 3), "out": torch.ones(3, 144)}, TypeError, "out must be torch.bfloat16 or"),
        ({"out": zeros(3, 144, dtype=torch.float16)}, TypeError, "out must be torch.bfloat16"),
        ({"out": zeros(3, 128)}, ValueError, r"out must be \[3, 144\]"),
        ({"out": zeros(1, 144).expand(3, 144)}, ValueError, "the rows of out overlap"),
    ],
)
def test_a_bad_argument_is_named(kernels, changes, error, message):
    with pytest.raises(error, match=message):
        kernels.fp8_block_gemm(**arguments() | changes)


def test_the_output_may_not_take_the_place_of_x(kernels):
    given = arguments()
    with pytest.raises(ValueError, match="out shares memory with x"):
        kernels.fp8_block_gemm(**given, out=given["x"][:, :144])
