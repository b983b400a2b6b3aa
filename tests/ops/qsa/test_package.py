"""What is tuned, compiled and emitted for Qwen's indexer, with no GPU."""

import re

import pytest

from autotune.emit.cached import import_package
from autotune.ops import operation, operation_names
from autotune.spaces.space import load_space
from tests.ops.qsa.sample import CANDIDATES, FOR_DECODE, INDEXERS, SPACE, small_shape, usual_shapes
from tests.samples import A100, H100, L4

MIB = 1 << 20


@pytest.mark.parametrize("gpu", [A100, H100], ids=["sm_80", "sm_90a"])
def test_every_knob_value_compiles_within_its_shared_memory_and_no_fallback_spills(builder, gpu):
    others = [load_space(operation(op)) for op in ("qsa_compress", "qsa_select")]
    pairs = [*((space, space.fallbacks[0]) for space in others), *((SPACE, c) for c in CANDIDATES)]
    builds = [builder.build(space, c, space.op.forms[-1 if gpu is A100 else 0], gpu.arch) for space, c in pairs]
    for (space, candidate), build in zip(pairs, builds, strict=True):
        assert candidate not in space.fallbacks or not build.result().spills, candidate
        if space is SPACE:
            [shared] = re.findall(r"shared=(\d+),", (build.result().folder / "plan.py").read_text())
            assert int(shared) <= SPACE.traits(candidate, small_shape(candidate, "bf16"), gpu)["shared_bytes"]
    knobs = SPACE.variants["portable"].entry.knobs
    assert {(knob, value) for knob in knobs for value in knobs[knob]} <= {s for c in CANDIDATES for s in c.settings}


@pytest.mark.parametrize(("gpu", "dtype"), [(A100, "fp16"), (H100, "bf16")], ids=["sm_80", "sm_90a"])
def test_the_kernel_for_decode_is_searched_there_and_never_spills(builder, gpu, dtype):
    assert not any(builder.build(SPACE, c, {"dtype": dtype}, gpu.arch).result().spills for c in FOR_DECODE)
    for shape in usual_shapes(4, 128):
        assert any(c.variant == "decode" for c in SPACE.feasible(shape, gpu)) == (shape["q_len"] == 1)


@pytest.mark.parametrize("gpu", [A100, L4, H100], ids=lambda gpu: gpu.name)
@pytest.mark.parametrize("indexer", INDEXERS, ids=str)
def test_every_shape_of_the_grid_has_a_candidate_and_a_fast_fallback(indexer, gpu):
    for shape in usual_shapes(*indexer):
        assert SPACE.feasible(shape, gpu)
        assert SPACE.first_fitting(SPACE.fallbacks, shape, gpu).variant == "portable"


def test_tuning_qsa_select_tunes_its_scores_and_a_top_k_of_blocks(cli):
    rows = cli("tune", "qsa_select", "--model", "qwen4-exp", "--dry-run", "--json").json()

    scores, top = ([row["shape"] for row in rows if row["op"] == op] for op in ("qsa_scores", "topk_indices"))
    assert len(scores) == len(top) == 18
    assert {(s["heads"], s["head_dim"], s["kv_len"]) for s in scores} == {(4, 128, 32768), (4, 128, 131072)}
    assert {(s["k"], s["kv_len"]) for s in top} == {(512, 8192), (512, 32768), (512, 1 << 20)}


@pytest.mark.parametrize(
    ("op", "brought"), [("qsa_select", {"qsa_scores", "topk_indices"}), ("qsa_scores", set()), ("qsa_compress", set())]
)
def test_an_operation_is_emitted_with_what_it_calls_and_its_scratch_is_bounded(cli, tmp_path, shipped, op, brought):
    outcome = cli(
        "emit", op, "--arch", "sm_90", "--results", tmp_path, "--out", tmp_path / "out", "--name", f"only_{op}"
    )
    assert outcome.status == 0, outcome.stderr

    kernels = import_package(tmp_path / "out" / f"only_{op}")

    assert set(kernels.__all__) & set(operation_names()) == {op, *brought}
    if brought:
        assert 100 * MIB < kernels.scratch_bytes(op, tokens=8192, kv_len=131072) <= 256 * MIB
        assert kernels.scratch_bytes(op, tokens=8192, kv_len=1 << 20, heads=16, head_dim=256, batch=4) <= 256 * MIB
        assert kernels.scratch_bytes(op, tokens=1, kv_len=131072) < MIB
