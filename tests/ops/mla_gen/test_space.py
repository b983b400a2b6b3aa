"""The shapes, candidates and kernels of the absorb products, with no GPU."""

import pytest

from autotune.codegen.recipe import CompileError
from autotune.ops import Scope, operation
from autotune.runtime.ops._absorb import LAYOUTS
from autotune.spaces.space import load_space
from autotune.workloads.models import deploy
from tests.interpreter import error_in_the_gate
from tests.ops.mla_gen.sample import OP, SAMPLE, SPACE, shape
from tests.samples import A100, H100

both = pytest.mark.parametrize("op", [OP, operation("mla_gen_post")], ids=lambda op: op.name)
cards = pytest.mark.parametrize("gpu", [A100, H100], ids=["sm_80", "sm_90a"])


def test_a_model_gives_the_widths_and_vllms_layouts():
    glm = deploy("glm-4.7-flash", tp=2)
    assert OP.keys_for(glm) == [{"heads": 10, "k": 192, "n": 512, "layout": "n_major", "dtype": "bf16"}]
    assert operation("mla_gen_post").keys_for(glm) == [
        {"heads": 10, "k": 512, "n": 256, "layout": "k_major", "dtype": "bf16"}
    ]


def test_the_other_layout_and_dtype_inherit_a_row():
    heirs = {(heir["layout"], heir["dtype"]) for heir in OP.heirs(shape(16, 8))}
    assert heirs == {("n_major", "fp16"), ("k_major", "bf16"), ("k_major", "fp16")}


@both
@pytest.mark.parametrize(("model", "tp"), [("deepseek-v3", 1), ("deepseek-v3", 128), ("glm-4.7-flash", 4)])
def test_cuda_competes_in_every_row_but_the_top_one_which_cublas_has_alone(op, model, tp):
    [fixed], space = op.keys_for(deploy(model, tp)), load_space(op)
    *rows, top = op.usual_shapes(fixed, Scope())
    assert all(any(c.variant == "burst" for c in space.feasible(row, H100)) for row in rows)
    assert space.feasible(top, H100) == []


def test_a_batch_limit_drops_rows_but_keeps_the_top():
    [fixed] = OP.keys_for(deploy("deepseek-v3", 8))
    assert [row["tokens"] for row in OP.usual_shapes(fixed, Scope(max_batch=10, q_len=2))] == [1, 8, 16, 32, 2048]


@cards
@pytest.mark.parametrize(("k", "n"), [(8, 8), (96, 512), (320, 128), (77, 33)])
def test_unusual_widths_have_a_generated_candidate(gpu, k, n):
    assert SPACE.feasible(shape(4, 5, k, n), gpu)


@pytest.mark.parametrize(
    ("sizes", "rule"),
    [
        (shape(2, 8), None),
        (shape(2, 8, k=256), "whole_tiles"),
        (shape(2, 8, n=520), "whole_tiles"),
        (shape(2, 8 * 65535 + 1), "a smaller launches[0].grid[1]"),
        (shape(65536, 1), "a smaller launches[0].grid[2]"),
        (shape(2, 1, n=2**23), "strides_fit_32_bits"),
    ],
)
def test_the_cuda_kernel_declines_what_it_would_get_wrong(sizes, rule):
    assert SPACE.broken_constraint(SAMPLE["burst"][1], sizes, H100) == rule


@cards
@pytest.mark.parametrize("variant", ["burst", "portable", "unaligned"])
def test_every_knob_value_compiles_in_both_layouts_and_nothing_spills(builder, variant, gpu):
    knobs = SPACE.variants[variant].entry.knobs
    assert {s for c in SAMPLE[variant] for s in c.settings} == {(knob, v) for knob in knobs for v in knobs[knob]}
    forms = OP.forms[::3] if gpu is H100 else OP.forms[1:3]
    builds = {(str(c), str(f)): builder.build(SPACE, c, f, gpu.arch) for c in SAMPLE[variant] for f in forms}
    assert [name for name, build in builds.items() if build.result().spills] == []


@pytest.mark.parametrize("change", [{"tile_m": 12}, {"tile_n": 96}, {"tile_k": 96}, {"passes": 4}], ids=str)
def test_a_config_that_would_be_wrong_does_not_compile(builder, change):
    candidate = SPACE.candidate("burst", SAMPLE["burst"][1].config | change)
    with pytest.raises(CompileError, match="static assertion"):
        builder.build(SPACE, candidate, OP.forms[0], H100.arch).result()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("candidate", "sizes"),
    [*((c, (3, 67, 72, 136)) for c in SAMPLE["portable"]), (SAMPLE["unaligned"][0], (2, 33, 65, 35))],
    ids=str,
)
def test_partial_triton_tiles_pass_the_gate(process, tmp_path, candidate, sizes, layout):
    """In fp16 only: the interpreter's bf16 product is wrong."""
    assert process.call(120, error_in_the_gate, candidate, shape(*sizes, layout, "fp16"), tmp_path, OP.name) < 2**-11
