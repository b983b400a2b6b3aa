"""Every variant compiles for each card that it claims, and every shape has kernels, with no GPU."""

import re

import pytest

from autotune.ops import Scope
from autotune.runtime.plans import load_plan
from autotune.tables.catalog import Listing
from autotune.workloads.models import deploy
from tests.covering import covering, space_of
from tests.ops.fp8_block_gemm.cases import OP
from tests.samples import A100, H100, L4

SPACE = space_of(OP)
FORMS = SPACE.op.forms
SHAPE = {"m": 300, "n": 2112, "k": 7168}


def untuned(shape, gpu):
    return Listing(SPACE, {}, [gpu.arch]).explain(shape, gpu).winner


def few(pairs):
    """Each brings a new knob value. The two kinds of x take turns."""
    chosen, covered = [], set()
    while pairs := [pair for pair in pairs if not covered.issuperset(pair[0].settings)]:
        turn = [pair for pair in pairs if (pair[1]["x_dtype"] == "fp8") == len(chosen) % 2] or pairs
        chosen.append(max(turn, key=lambda pair: len(set(pair[0].settings) - covered)))
        covered |= set(chosen[-1][0].settings)
    return chosen


def require_builds(builder, pairs, gpu):
    """Within the card's shared memory, with no scratch beyond a quantised x, and for CUDA with no spill."""
    for candidate, form, build in [(c, form, builder.build(SPACE, c, form, gpu.arch)) for c, form in pairs]:
        kernel = build.result()
        shared = max(map(int, re.findall(r"shared=(\d+),", (kernel.folder / "plan.py").read_text())))
        assert shared <= gpu.shared_bytes_per_block, candidate
        assert not kernel.spills or SPACE.variants[candidate.variant].backend == "triton", candidate
        scratch = load_plan(kernel.folder).scratch_bytes(SPACE.op.signature.dense_call(**SHAPE, **form), gpu)
        traits = SPACE.traits(candidate, SHAPE | form, gpu)
        assert scratch == 56 * (128 + 4) * 300 * traits.get("quantizes_first", 0)
        # The warpgroups trade 168 registers each. With fewer at the start, those that grow would wait for ever.
        if candidate.variant == "persistent" and candidate.config["tile_m"] > 64:
            assert kernel.registers == 168, candidate


@pytest.mark.parametrize("name", ["ring", "wgmma", "persistent", "portable"])
def test_every_knob_value_compiles_for_hopper(builder, name):
    pairs, knobs = few(covering(OP, name, H100)), SPACE.variants[name].entry.knobs

    assert {s for c, _ in pairs for s in c.settings} == {(knob, value) for knob in knobs for value in knobs[knob]}
    assert {form["x_dtype"] == "fp8" for _, form in pairs} == {False, True}
    require_builds(builder, pairs, H100)


def test_earlier_cards_get_kernels_too(builder):
    portable, unaligned = SPACE.fallbacks_for(FORMS[0], L4.arch)
    ring = next(c for c in SPACE.feasible(SHAPE | FORMS[0] | {"m": 8}, L4) if c.variant == "ring")
    require_builds(builder, [(ring, FORMS[0]), (ring, FORMS[3]), (portable, FORMS[2])], L4)
    require_builds(builder, [(portable, FORMS[0]), (unaligned, FORMS[3])], A100)


@pytest.mark.parametrize("gpu", [A100, L4, H100], ids=lambda gpu: gpu.name)
def test_every_shape_of_the_presets_has_candidates_and_a_fast_fallback(gpu):
    """DeepSeek-V3.2 has V3's projections."""
    deployments = [deploy(name, tp) for name in ("deepseek-v3", "kimi-k2") for tp in (1, 8)]
    shapes = [
        shape for d in deployments for key in SPACE.op.keys_for(d) for shape in SPACE.op.usual_shapes(key, Scope())
    ]
    assert shapes
    for shape in SPACE.op.distinct(shapes):
        backends = {SPACE.variants[candidate.variant].backend for candidate in SPACE.feasible(shape, gpu)}
        assert "triton" in backends and ("cuda" in backends or gpu is not H100), shape
        assert untuned(shape, gpu).variant in (("wgmma", "persistent") if gpu is H100 else ("portable",))


@pytest.mark.parametrize(
    ("sizes", "start"),
    [
        ({"m": 16}, "wgmma.tile_m8."),
        ({"m": 17}, "wgmma.tile_m24."),
        ({"m": 32, "n": 7168}, "wgmma.tile_m16."),
        ({"m": 32, "n": 24576}, "persistent.tile_m64."),
        ({"m": 1, "n": 1000}, "persistent.tile_m64."),
        ({"m": 257}, "persistent.tile_m256."),
        ({"m": 2**30}, "portable"),
        ({"n": 1001, "k": 77}, "unaligned"),
    ],
)
def test_an_untuned_call_on_hopper_gets_a_kernel_for_its_size(sizes, start):
    assert str(untuned(SHAPE | sizes | FORMS[0], H100)).startswith(start)


@pytest.mark.parametrize("name", ["ring", "wgmma"])
def test_more_tiles_than_a_grid_axis_holds_are_left_to_a_fallback(name):
    candidate, form = covering(OP, name, H100)[0]
    most = 65535 * candidate.config["tile_m"]
    assert not SPACE.broken_constraint(candidate, SHAPE | form | {"m": most}, H100)
    assert "grid" in SPACE.broken_constraint(candidate, SHAPE | form | {"m": most + 1}, H100)
