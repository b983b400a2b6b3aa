"""Every operation on each card that the docs name, with no GPU."""

import itertools
import re

import pytest

from autotune.ops import Scope, Use, operations
from autotune.runtime.selection import Gpu
from tests.covering import space_of
from tests.samples import A100, L4

CARDS = [A100, Gpu("A10", 86, 72, 101376), L4, Gpu("B200", 100, 148, 232448), Gpu("RTX 5090", 120, 170, 101376)]
ON_EACH_CARD = pytest.mark.parametrize("gpu", CARDS, ids=lambda gpu: f"sm_{gpu.arch}")
SIZES = {"n": 2112, "k": 7168}  # keys with no default


def usual_shapes(op, form):
    given = {name: SIZES[name] for name in op.signature.keys if name in SIZES and name not in op.defaults} | form
    return op.usual_shapes(op.checked_shape(given, op.name, needs_axes=False), Scope(quick=True))


def one_form_a_family(op):
    return [next(forms) for _, forms in itertools.groupby(op.forms, op.family)] if op.signature.tuned else op.forms


@ON_EACH_CARD
def test_each_shape_has_a_candidate_and_an_aligned_fallback(gpu):
    for op in (op for op in operations(None) if op.signature.tuned and op.use is not Use.LAYER):
        space = space_of(op.name)
        for shape in (shape for form in one_form_a_family(op) for shape in usual_shapes(op, form)):
            assert space.feasible(shape, gpu) or space.vendors(), (op.name, shape)
            assert space.first_fitting(space.fallbacks, shape, gpu).variant != "unaligned", (op.name, shape)


@pytest.mark.slow
@ON_EACH_CARD
@pytest.mark.parametrize("op", operations(None), ids=lambda op: op.name)
def test_each_fallback_compiles_and_those_that_are_offered_fit_shared_memory(builder, op, gpu):
    space = space_of(op.name)
    pairs = [(c, form) for form in op.forms for c in space.fallbacks_for(form, gpu.arch)]
    pairs += [(c, form) for form in op.forms for one in space.invariant_for(form, gpu.arch) for _, c in one.kernels]
    for candidate, form, build in [(c, form, builder.build(space, c, form, gpu.arch)) for c, form in pairs]:
        shared = map(int, re.findall(r"shared=(\d+),", (build.result().folder / "plan.py").read_text()))
        if max(shared, default=0) > gpu.shared_bytes_per_block:
            assert op.signature.tuned, (candidate, form)
            assert all(space.broken_constraint(candidate, shape, gpu) for shape in usual_shapes(op, form)), candidate
