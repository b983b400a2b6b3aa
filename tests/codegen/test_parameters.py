"""Each parameter of a kernel gets the argument of its name, and a list in the wrong order is refused."""

import pytest

from autotune.codegen.parameters import cuda_parameters, triton_parameters
from autotune.codegen.plan import Resolved
from autotune.codegen.recipe import recipe_for
from autotune.errors import UserError
from autotune.ops import operation
from autotune.spaces.space import load_space
from tests.samples import OP, assert_refused, shape, write_space

LAUNCH = {"entry": "fill", "grid": [1]}
SOURCES = {
    "cu": lambda names: f'extern "C" __global__ void fill({", ".join(f"long {name}" for name in names)}) {{}}',
    "py": lambda names: f"import triton\n\n@triton.jit\ndef fill({', '.join(names)}):\n    pass\n",
}


@pytest.fixture(params=SOURCES)
def space_file(request, tmp_path):
    def write(parameters, *launches, **changes):
        file = write_space(tmp_path, launches=[LAUNCH | launch for launch in launches], **changes)
        (tmp_path / f"tiny.{request.param}.j2").write_text(SOURCES[request.param](parameters.split()))
        file.write_text(file.read_text().replace("tiny.cu.j2", f"tiny.{request.param}.j2"))
        return file

    return write


def recipe(file):
    space = load_space(OP, [file])
    return recipe_for(space, space.candidate("tiny", {"tile": 8}), shape(8), 90)


def test_a_parameter_gets_what_has_its_name_or_what_args_gives_it(space_file):
    changes = {"derived": {"tiles": "n // tile"}, "divisible": {"out": 16, "tiles": 2}}

    made = recipe(space_file("k c parts tile tiles n", {"args": {"n": "2 * n", "c": "out"}}, **changes))

    assert "fill(call.k, out.data_ptr(), parts.data_ptr(), 8, call.n // 8, 2 * call.n" in made.plan
    assert (made.entries[0].pointers, made.entries[0].divisors) == ({1: "bf16", 2: "fp32"}, {1: 16, 4: 2})


@pytest.mark.parametrize(
    ("parameters", "args", "passed"),
    [
        ("m n k", ["m", "n", "k"], "call.m, call.n, call.k"),
        ("rows columns depth", ["n", "m", "2 * k"], "call.n, call.m, 2 * call.k"),
        ("batch m n", ["m", "n", "k"], "call.m, call.n, call.k"),
        ("n out_stride", ["n", "n"], "call.n, call.n"),
        ("m n", {"m": "n", "n": "m"}, "call.n, call.m"),
    ],
)
def test_a_kernel_may_have_names_of_its_own(space_file, parameters, args, passed):
    assert f"fill({passed}" in recipe(space_file(parameters, {"args": args})).plan


@pytest.mark.parametrize(
    ("launch", "message"),
    [
        ({"args": ["x", "weight", "m", "k", "n"]}, "out of order: n gets k, k gets n. Correct the order, or pass"),
        ({"args": ["x", "weight", "n", "k", "m"]}, "out of order: m gets n, n gets k, k gets m"),
        ({}, "nothing is called weights, .* `args: {weights: ...}`, or rename it. Did you mean weight"),
        ({"args": {"weight": "weight"}}, "has no parameter weight, which `args` names. Did you mean weights"),
        ({"entry": "fil"}, "cannot find its parameters"),
    ],
)
def test_a_wrong_argument_is_named(space_file, launch, message):
    with pytest.raises(UserError, match=f"space.yaml: variants.tiny: fill?.* {message}"):
        recipe(space_file("x weights m n k", launch))


def test_a_command_refuses_a_swap_in_a_launch_that_only_later_configs_have(space_file, cli, tmp_path):
    launches = {"when": "tile == 8"}, {"when": "tile == 16", "args": ["weight", "x"]}
    outcome = cli("emit", OP.name, "--space", space_file("x weight", *launches), "--out", tmp_path / "package")
    assert_refused(outcome, "fill: `args` is out of order: x gets weight, weight gets x")


HEADER = """#define AS_PARAMETER(type, name) type name,
#define COMMON(X) X(const int*, table) /* X(int, gone) */ \\
  X(i64, stride) MORE(X)
#define MORE(X) X(u32, slots)
#define PARAMETERS COMMON(AS_PARAMETER) float scale
#ifdef WIDE
#define LAST long wide
#else
#define LAST int narrow
#endif
"""


@pytest.mark.parametrize(
    ("declared", "names"),
    [
        ("PARAMETERS, const __grid_constant__ TensorMap map", ["table", "stride", "slots", "scale", "map"]),
        ("const Pair<int, 2>* __restrict__ a,  // b, (c)\n float *d, int e[4]", ["a", "d", "e"]),
        ("void", []),
        ("int a, LAST", None),
        ("int a\n#if WIDE\n, int b\n#endif\n", None),
    ],
)
def test_cuda_parameters_are_read_through_macros_but_never_guessed(declared, names):
    source = f"""// __global__ void fill(int old) {{
extern "C" __global__ void refill(int other) {{ printf("/*"); }}
extern "C" __global__ void __launch_bounds__(32 * (kWarps + 1), 1)
fill({declared}) {{ if (fill(3)) {{}} }}  /* the end */"""
    assert cuda_parameters("fill", [source, HEADER]) == names
    assert cuda_parameters("fill", [source.replace("\n", "\r\n"), HEADER.replace("\n", "\r\n")]) == names


def test_triton_parameters_are_read_past_comments_and_annotations():
    source = "\ndef refill(x): ...\ndef fill(\n    a,  # b, (c)\n    stride: tl.int64,\n):\n    pass"
    assert triton_parameters("fill", source) == ["a", "stride"]


def test_decodes_one_list_serves_three_operations():
    def passed(op):
        space = load_space(operation(op))
        variant = space.variants["few_rows"]
        resolved = Resolved(variant, space.candidate("few_rows", next(variant.configs())), space.op.forms[0], 90)
        return resolved.arguments["attend"]

    dense, sparse, fused = map(passed, ("mla_decode", "sparse_mla", "layer_attend"))

    assert len(dense) == len(sparse) == len(fused) == 43
    assert dense[:5] == fused[:5] == ["block_table", "seq_lens", "table_stride", "per_page", "kv_len"]
    assert sparse[:5] == ["indices", 0, "indices_stride", "per_page", "k"]
    assert fused[32:37] == ["scratch", "whole", "512 * heads", 0, 512]
