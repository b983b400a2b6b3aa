"""append_kv_int8 on the CPU, in the interpreter, compiled for each card, and on a GPU."""

import pytest
import torch

from autotune.ops import operation
from autotune.runtime.tensors import ACTIVATIONS
from autotune.spaces.space import load_space
from tests.interpreter import run_case
from tests.ops.append_kv_int8.cases import CASES
from tests.ops.far import LARGE
from tests.tensors import DEVICES, ints


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", CASES)
def test_in_the_package(kernels, case, device):
    for dtype in ACTIVATIONS:
        case(kernels, device, dtype)


@pytest.mark.parametrize("case", CASES)
def test_in_the_interpreter(process, tmp_path, case):
    process.call(120, run_case, case, tmp_path)


def test_it_compiles_without_spills(builder):
    space = load_space(operation("append_kv_int8"))
    orders = zip(space.fallbacks, space.op.forms, strict=True)
    builds = [builder.build(space, candidate, form, arch) for candidate, form in orders for arch in (80, 90)]
    assert [build.result().spills for build in builds] == [0] * 4


@pytest.mark.gpu
@LARGE
def test_many_rows_reach_the_far_end_of_a_cache(kernels, roomy):
    capacity, tokens = 2**24 + 70_000, 70_000
    k = torch.randint(-128, 128, (1, tokens, 1, 256), device="cuda").bfloat16()
    caches, ones = torch.zeros(2, 1, 1, capacity, 256, dtype=torch.int8, device="cuda"), torch.ones(1, 256).cuda()

    kernels.append_kv_int8(k, k, *caches, ints("cuda", capacity), k_scale=ones, v_scale=ones)

    for cache in caches[:, 0, 0]:
        assert torch.equal(cache[-tokens:].bfloat16(), k[0, :, 0]) and not cache[:tokens].any()
