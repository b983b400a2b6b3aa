"""The Triton kernels against the reference, with no GPU. In fp16 only: the interpreter's bf16 product is wrong."""

import pytest

from tests.interpreter import error_in_the_gate
from tests.ops.qkv_a_gemm.sample import SPACE, covering
from tests.samples import A100, shape


@pytest.mark.parametrize(("m", "n", "k"), [(1, 8, 8), (35, 136, 1096), (130, 520, 72)])
@pytest.mark.parametrize("candidate", covering("portable", A100), ids=str)
def test_partial_tiles_and_empty_splits_pass_the_gate(process, tmp_path, candidate, m, n, k):
    assert process.call(120, error_in_the_gate, candidate, shape(m, n, k, "fp16"), tmp_path) < 2**-11


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (33, 65, 129)])
def test_the_last_fallback_takes_odd_sizes(process, tmp_path, m, n, k):
    assert process.call(120, error_in_the_gate, SPACE.fallbacks[-1], shape(m, n, k, "fp16"), tmp_path) < 2**-11
