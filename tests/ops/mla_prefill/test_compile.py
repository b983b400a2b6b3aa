"""Every variant compiles for each card that it claims, with no GPU."""

import re
import subprocess

import pytest
from triton import knobs

from autotune.ops import Scope
from autotune.runtime.plans import load_plan
from autotune.tables.store import Results
from tests.covering import covering, space_of
from tests.samples import A100, H100, L4

SPACE = space_of("mla_prefill")


def usual_shapes(form):
    return SPACE.op.usual_shapes(form, Scope())


@pytest.mark.parametrize(("q_len", "is_offered"), [(2048, True), (3072, False)])
def test_folded_is_offered_only_where_full_sequences_would_be_one_wave_too(q_len, is_offered):
    uneven = SPACE.op.checked_shape({"heads": 2, "batch": 4, "q_len": q_len, "tokens": 2 * q_len}, "a test")
    assert ("folded" in {one.variant for one in SPACE.feasible(uneven, H100)}) == is_offered


def test_no_shipped_row_runs_folded_over_two_waves():
    tables = Results.of_tilefit().tables(SPACE.op).values()
    folded = [(table.gpu, row.shape) for table in tables for row in table.rows if row.variant == "folded"]
    assert folded and all(s["heads"] * s["batch"] * -(-s["q_len"] // 128) <= gpu.sms for gpu, s in folded)


@pytest.mark.parametrize(
    ("name", "gpu"), [("persistent", H100), ("folded", H100), ("portable", H100), ("portable", A100)]
)
def test_every_knob_value_compiles_within_its_shared_memory_and_scratch(builder, name, gpu):
    """Triton is slow, so each card gets one head size."""
    widths = {192, 256} if name != "portable" else {192 if gpu is H100 else 256}
    pairs = [(c, form) for c, form in covering("mla_prefill", name, gpu) if form["head_dim"] in widths]
    builds = [(c, form, builder.build(SPACE, c, form, gpu.arch)) for c, form in pairs]
    assert builds
    for candidate, form, build in builds:
        kernel, top = build.result(), usual_shapes(form)[-1]
        shared = max(map(int, re.findall(r"shared=(\d+),", (kernel.folder / "plan.py").read_text())))
        traits = SPACE.traits(candidate, top, gpu)
        assert shared <= max(traits["shared_bytes"], traits.get("split_shared_bytes", 0)), candidate
        assert not kernel.spills or name == "portable" or form["kv_dtype"] == "fp8", candidate
        if name != "portable" and candidate.config["tile_rows"] == 128:
            assert kernel.registers == 168, candidate  # with fewer, setmaxnreg would wait for ever
        if name != "portable":
            usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", kernel.folder / "attend.cubin"])
            assert re.search(rb"attend_in_parts:\s+REG:168 ", usage), candidate  # likewise
        call = SPACE.op.signature.dense_call(**top)
        assert load_plan(kernel.folder).scratch_bytes(call, gpu) <= 4 * (call.batch + 1)


@pytest.mark.parametrize("gpu", [A100, L4, H100], ids=lambda gpu: gpu.name)
def test_every_shape_of_the_grid_has_a_candidate_and_a_fast_fallback(gpu):
    for shape in (shape for form in SPACE.op.forms for shape in usual_shapes(form)):
        assert ("persistent" in {c.variant for c in SPACE.feasible(shape, gpu)}) == (gpu is H100)
        assert SPACE.first_fitting(SPACE.fallbacks, shape, gpu).variant == "portable"
