"""The Triton kernels with no GPU: interpreted, and compiled for each card."""

import pytest

from autotune.codegen.builder import Builder
from autotune.ops import operation
from autotune.spaces.space import load_space
from tests.interpreter import run_case
from tests.ops.caches.cases import CASES, OPS


@pytest.mark.parametrize("case", CASES)
def test_in_the_interpreter(process, tmp_path, case):
    process.call(120, run_case, case, tmp_path)


def test_every_form_compiles_without_spills():
    spaces = [load_space(operation(name)) for name in OPS]
    with Builder() as builder:
        builds = [
            builder.build(space, candidate, form, arch)
            for space in spaces
            for candidate in space.fallbacks
            for form in space.op.forms
            for arch in (80, 90)
        ]
        assert [build.result().spills for build in builds] == [0] * 48
