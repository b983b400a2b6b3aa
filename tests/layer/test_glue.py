"""The layer's own kernels: interpreted, compiled for each card, and on a GPU."""

import pytest
import torch

from autotune.ops import operation
from autotune.runtime.layer import GLUE, SPARSE_GLUE
from autotune.runtime.layer.schedule import Schedule
from autotune.spaces.space import load_space
from tests.layer import index_glue, mixed_glue
from tests.layer.glue import CASES, REFERENCES, compare, glue_of, inputs_for
from tests.layer.interpreted import run_case
from tests.tensors import on


@pytest.mark.parametrize("case", [*CASES, *index_glue.CASES, *mixed_glue.CASES])
def test_in_the_interpreter(process, tmp_path, case):
    process.call(120, run_case, case, tmp_path)


def test_every_form_compiles_without_spills(builder):
    builds = [
        builder.build(space, candidate, form, arch)
        for space in (
            load_space(operation(name)) for name in (*GLUE, *SPARSE_GLUE, "merge_states", "mla_decode_ragged")
        )
        for form in space.op.forms
        for arch in (80, 90)
        for candidate in space.fallbacks_for(form, arch)
    ]
    assert [build.result().spills for build in builds] == [0] * 94


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("case", [*CASES, *mixed_glue.CASES])
def test_on_a_gpu(kernels, case, dtype):
    case(glue_of(kernels), "cuda", dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kv_dtype", [None, torch.float8_e4m3fn])
def test_expanding_is_exact_while_it_fills_the_card(kernels, dtype, kv_dtype):
    given = mixed_glue.expand_call(dtype, kv_dtype, 64, [5000, 0, 3000], 4096) | {"rows": 8000}
    given["kv_scale"] = kv_dtype and 0.5
    wanted, moved = torch.cat(REFERENCES.layer_expand(**given), 1).cuda(), on("cuda", given)
    assert all(torch.equal(torch.cat(glue_of(kernels).layer_expand(**moved), 1), wanted) for _ in range(20))


@pytest.mark.gpu
@pytest.mark.parametrize("kv_dtype", [None, torch.float8_e4m3fn])
@pytest.mark.parametrize("mixed", [{}, {"is_mixed": True, "decode_len": 1}])
def test_many_tokens_are_prepared_by_one_warp_each(kernels, kv_dtype, mixed):
    inputs = inputs_for([700, 1, 400], [700, 9, 650], torch.bfloat16, q_rank=1536, kv_dtype=kv_dtype, width=240)
    compare(glue_of(kernels), "cuda", inputs, Schedule(700, 700, 1400, 1400, 1, **mixed), kv_scale=kv_dtype and 0.5)
