"""append_kv_int8 on the CPU, in the interpreter, compiled for each card, and on a GPU."""

import pytest
import torch

from autotune.ops import operation
from autotune.runtime.tensors import ACTIVATIONS
from autotune.spaces.space import load_space
from tests.cache.cases import ints
from tests.cache.interpreted import run_case
from tests.gqa.appends import CASES
from tests.kernels.test_gpu_kernels import late_copier


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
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
def test_many_rows_reach_the_far_end_of_a_cache(kernels):
    capacity, tokens = 2**24 + 70_000, 70_000
    k = torch.randint(-128, 128, (1, tokens, 1, 256), device="cuda").bfloat16()
    caches, ones = torch.zeros(2, 1, 1, capacity, 256, dtype=torch.int8, device="cuda"), torch.ones(1, 256).cuda()

    kernels.append_kv_int8(k, k, *caches, ints("cuda", capacity), k_scale=ones, v_scale=ones)

    for cache in caches[:, 0, 0]:
        assert torch.equal(cache[-tokens:].bfloat16(), k[0, :, 0]) and not cache[:tokens].any()


@pytest.mark.gpu
def test_nothing_is_read_before_the_previous_kernel_ends(kernels, builder):
    late_copy, k = late_copier(builder), torch.full((1, 1, 1, 64), 6.0, dtype=torch.float16, device="cuda")
    caches = torch.zeros(2, 1, 1, 1, 64, dtype=torch.int8, device="cuda")
    given = {"k": k, "v": k.clone(), "seq_lens": ints("cuda", 1)}
    given |= {name: torch.full((1, 64), 2.0, device="cuda") for name in ("k_scale", "v_scale")}
    kernels.append_kv_int8(**given, k_cache=caches[0], v_cache=caches[1])  # binds it, so that later launches are prompt
    for target in given.values():
        source = target.clone()
        target.zero_()
        caches.zero_()
        late_copy(target.data_ptr(), source.data_ptr(), source.nbytes // 2, 1_000_000)
        kernels.append_kv_int8(**given, k_cache=caches[0], v_cache=caches[1])
        assert (caches == 3).all()
