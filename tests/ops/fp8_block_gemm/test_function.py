"""The public function of an emitted package: its dtypes, and empty calls."""

import pytest
import torch

from tests.ops.fp8_block_gemm.cases import E4M3
from tests.tensors import DEVICES


def arguments(device="cpu", m=3, n=144, k=272, dtype=torch.bfloat16):
    tensors = {"x": torch.randn(m, k).to(dtype), "weight": torch.randn(n, k).to(E4M3)}
    tensors["weight_scale"] = torch.rand(-(-n // 128), -(-k // 128))
    return {name: tensor.to(device) for name, tensor in tensors.items()}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("ue8m0", [False, True])
def test_quantising_first_gives_the_same_bits(kernels, device, ue8m0):
    given = arguments(device)
    codes, scales = kernels.quantize_fp8(given["x"], ue8m0=ue8m0)

    inside = kernels.fp8_block_gemm(**given, ue8m0=ue8m0)
    apart = kernels.fp8_block_gemm(**given | {"x": codes}, x_scale=scales)

    assert inside.dtype == apart.dtype == torch.bfloat16 and torch.equal(inside, apart)
    assert not torch.equal(inside, kernels.fp8_block_gemm(**given, ue8m0=not ue8m0))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("m", "n", "k"), [(0, 16, 128), (3, 0, 128), (3, 16, 0)])
def test_a_size_of_zero_gives_zeros(kernels, device, m, n, k):
    out = kernels.fp8_block_gemm(**arguments(device, m, n, k, torch.float16))
    assert (out.shape, out.dtype) == ((m, n), torch.float16) and not out.any()
