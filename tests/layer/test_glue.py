"""The layer's own kernels: interpreted, compiled for each card, and on a GPU."""

import pytest
import torch

from autotune.ops import operation
from autotune.runtime.layer import GLUE, SPARSE_GLUE
from autotune.spaces.space import load_space
from tests.layer import index_glue, mixed_glue
from tests.layer.glue import CASES, glue_of
from tests.layer.interpreted import run_case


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
    assert [build.result().spills for build in builds] == [0] * 74


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("case", [*CASES, *mixed_glue.CASES])
def test_on_a_gpu(kernels, case, dtype):
    case(glue_of(kernels), "cuda", dtype)
