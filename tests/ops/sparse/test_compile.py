"""Every variant compiles for each card that it claims, with no GPU."""

import re

import pytest
import torch

from autotune.ops import Scope
from autotune.runtime.plans import load_plan
from autotune.tables.catalog import Listing
from tests.covering import covering, space_of
from tests.ops.sparse.sample import OPS, SPACES, VARIANTS
from tests.plans import call_of
from tests.samples import A100, H100, L4
from tests.tensors import E4M3, ints

MIB = 1 << 20
OUTPUT_BYTES = {
    "topk_indices": lambda call: 4 * call.tokens * call.k,
    "sparse_mla": lambda c: 1024 * c.tokens * c.heads,
    "sparse_gqa": lambda call: min(2 * call.batch * call.q_len * call.heads * call.head_dim, 128 * MIB),
}


def usual_shapes(op, form):
    operation = space_of(op).op
    return operation.usual_shapes(operation.checked_shape(form, op, needs_axes=False), Scope())


@pytest.mark.parametrize("gpu", [pytest.param(A100, marks=pytest.mark.slow), H100], ids=["sm_80", "sm_90a"])
@pytest.mark.parametrize(("op", "name"), VARIANTS)
def test_every_knob_value_compiles_within_its_shared_memory_and_scratch(builder, op, name, gpu):
    space = SPACES[op]
    pairs = covering(op, name, gpu)
    if op == "sparse_gqa" and space.variants[name].backend == "triton":  # slow, so each card gets one family
        family = 256, gpu is H100
        pairs = [(c, form) for c, form in pairs if space.op.family(form) == family]
    builds = [(c, form, builder.build(space, c, form, gpu.arch)) for c, form in pairs]
    assert builds or (gpu is A100 and space.variants[name].backend == "cuda")
    for candidate, form, build in builds:
        folder, shapes = build.result().folder, usual_shapes(op, form)
        allowed = space.traits(candidate, shapes[0], gpu).get("shared_bytes", 0)
        shared = map(int, re.findall(r"shared=(\d+),", (folder / "plan.py").read_text()))
        limited = "fits_shared_memory" in space.variants[name].constraints
        assert max(shared, default=allowed) <= (allowed if limited else L4.shared_bytes_per_block), candidate
        plan = load_plan(folder)
        for call in (space.op.signature.dense_call(**shape) for shape in shapes):
            most = max(64 * MIB, 2 * OUTPUT_BYTES[op](call)) if op in OUTPUT_BYTES else 0
            assert plan.broken_constraint(call, gpu) or plan.scratch_bytes(call, gpu) <= most, (candidate, call)


@pytest.mark.parametrize("gpu", [A100, L4, H100], ids=lambda gpu: gpu.name)
@pytest.mark.parametrize("op", OPS)
def test_every_shape_of_the_grid_has_a_candidate_and_a_fast_fallback(op, gpu):
    space = SPACES[op]
    for shape in (shape for form in space.op.forms for shape in usual_shapes(op, form)):
        assert space.feasible(shape, gpu)
        untuned = Listing(space, {}, [gpu.arch]).explain(shape, gpu).winner
        assert untuned.variant == ("graded" if (op, gpu) == ("topk_indices", H100) else "portable")


@pytest.mark.parametrize("page_size", [1, 2, 3, 5, 12, 64])
def test_gather_is_searched_only_where_stream_does_not_fit(page_size):
    space = SPACES["paged_indexer_logits"]
    for shape in usual_shapes(space.op.name, {"page_size": page_size})[::5]:
        offered = {c.variant for c in space.feasible(shape, H100)}
        assert offered & {"gather", "stream"} == {"gather" if page_size % 4 else "stream"}


def test_gather_has_no_spills_and_takes_any_pages_but_only_aligned_queries(builder):
    op, q, table = "paged_indexer_logits", torch.empty(132, dtype=E4M3), ints("cpu", [0, 1])
    rest = dict(weights=torch.empty(1, 1, 1), block_table=table, seq_lens=ints("cpu", 2))
    for candidate, form in covering(op, "gather", H100):
        kernel = builder.build(SPACES[op], candidate, form, H100.arch).result()
        assert kernel.spills == 0
        for page_size, q_offset, broken in [(1, 0, None), (2, 0, None), (3, 0, None), (5, 0, None), (8, 4, "aligned")]:
            cache = torch.empty(4 + 2 * page_size * 132, dtype=torch.uint8)[4:].view(2, -1)
            call = call_of(op, q=q[q_offset:][:128].view(1, 1, 1, 128), k_cache=cache, **rest)
            found = load_plan(kernel.folder).broken_constraint(call, H100)
            assert (found and found.partition(":")[0]) == broken


@pytest.mark.parametrize("op", [*OPS, "mla_decode"])
def test_the_first_fallback_compiles_for_an_earlier_card(builder, op):
    """On the last form, which has the narrowest cache. `-m slow` takes every knob value and form."""
    space = space_of(op)
    shape = usual_shapes(op, space.op.forms[-1])[0]
    kernel = builder.build(space, space.first_fitting(space.fallbacks, shape, A100), shape, A100.arch).result()
    assert kernel.registers > 0
