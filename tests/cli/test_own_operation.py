"""examples/own_operation, and declarations with mistakes, from a folder outside the checkout."""

import ast
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from autotune.codegen.functions import functions_source
from autotune.emit.cached import import_package
from autotune.errors import UserError
from autotune.measure import gate
from autotune.measure.pinned import pinned
from autotune.ops import Scope, adopt, operation
from autotune.ops.problem import problem, timing_inputs
from autotune.runtime.launcher import describe_gpu
from autotune.search.study import space_digest
from autotune.spaces.space import adopt_declared, load_space
from tests.interpreter import error_in_the_gate

EXAMPLE, NAME = Path(__file__).parents[2] / "examples/own_operation", "add_rms_norm"
SHAPE = {"tokens": 5, "hidden": 1096, "dtype": "fp16"}
END = "reference=reference,\n)\n"
WINNER = "vectors.rows2.block512.passes1.warps2"


@pytest.fixture
def own(tmp_path):
    """Gives the example's search space, with each text of its declaration replaced by the one after it."""
    folder = shutil.copytree(EXAMPLE, tmp_path / "mine")

    def edit(*changes, file=f"{NAME}.py"):
        text = (folder / file).read_text()
        for old, new in zip(changes[::2], changes[1::2], strict=True):
            assert old in text
            text = text.replace(old, new)
        (folder / file).write_text(text)
        return folder / "space.yaml"

    yield edit
    adopt([])


def adopted(space):
    adopt_declared([space])
    return problem(NAME)


SERVER = """
import sys
sys.modules.update(dict.fromkeys(["autotune", "jinja2", "yaml"]))
import torch
import mine

x, residual, weight = torch.tensor([[[1.0, -2.0]], [[2.0, 6.0]], [[2.0, 1.0]]], dtype=torch.float16)
mine.add_rms_norm(x, residual, weight[0], eps=3.5, out=x, total=residual)
print(x.tolist(), residual.tolist(), mine.scratch_bytes("add_rms_norm", tokens=4, hidden=64))
try:
    mine.add_rms_norm(x, residual, weight[0, :1])
except ValueError as error:
    print(error)
"""


def test_every_command_takes_it(own, card, cli, tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    own("[1, 2, 4]", "[1, 2]", "[2, 4, 8, 16, 32]", "[2]", file="space.yaml")
    own("from torch import Tensor", "Tensor = object")  # or each scripted worker would import torch
    card.space = own(END, END + "TUNING = dict(grid=dict(tokens=[64]), flops=lambda shape: 99)\n")
    card.script({WINNER: {"us": 4.0}})
    card.script_bench()
    row, package = {"tokens": 64, "hidden": 64, "dtype": "bf16"}, tmp_path / "package"

    [tuned] = card.tune("--shape=hidden=64", "--gpus=0", "--json", sizes=()).json()["rows"]
    assert (tuned["op"], tuned["shape"], tuned["time_us"], tuned["baseline_us"]) == (NAME, row, 4.0, 20.0)
    assert card.run("check", "--json").json()["counts"] == {"ok": 1}
    assert card.run("check", "--static", "--model=deepseek-v3", "--json").json()["counts"] == {"ok": 1}
    assert (
        f"{WINNER}\n  tokens=9 rounds up to the row tokens=64" in card.run("show", "--shape=tokens=9,hidden=64").stdout
    )
    assert [(one["shape"], one["kernel"]) for one in card.run("bench", NAME, "--json").json()["rows"]] == [
        (row, WINNER)
    ]
    assert card.run("report", "--out", tmp_path / "page.html", "--json").json()["rows"] == 1
    assert cli("diff", card.results, card.results, "--space", card.space).stdout == "Passed: 1 same.\n"

    emitted = card.run("emit", NAME, "--model=deepseek-v3", "--name=mine", "--out", package, "--json")
    assert (emitted.json()["own_rows"], emitted.stderr) == (1, "")
    served = subprocess.run([sys.executable, "-c", SERVER], cwd=package, capture_output=True, text=True)
    assert served.stdout.splitlines() == [
        "[[1.5, 1.0]] [[3.0, 4.0]] 0",
        "weight must be [2], but its shape is [1]",
    ], served.stderr
    compiled = torch.compile(import_package(package / "mine").add_rms_norm, backend="aot_eager", fullgraph=True)
    ones = torch.ones(1, 2, dtype=torch.bfloat16)
    assert [one.tolist() for one in compiled(ones, 2 * ones, ones[0], eps=7.0)] == [[[0.75] * 2], [[3.0] * 2]]

    without = cli("emit", "merge_states", "--arch=sm_90", "--results", card.results, "--out", tmp_path / "other")
    assert without.status == 0 and f"{NAME}.json is no operation's table, so it was not emitted" in without.stderr


def test_a_search_starts_afresh_when_the_file_changes(own):
    def study(*changes):
        adopt_declared([own(*changes)])
        return space_digest(load_space(operation(NAME)))

    assert study() == study() != study("Real(1e-6)", "Real(1e-5)")


def interpreted_error(space, variant, config, folder):
    adopt_declared([space])
    return error_in_the_gate(load_space(operation(NAME)).candidate(variant, config), SHAPE, folder, NAME)


@pytest.mark.parametrize(("block", "passes"), [(2048, 1), (512, 2)])
def test_its_kernel_passes_the_gate_in_the_interpreter(process, tmp_path, block, passes):
    config = {"rows": 2, "block": block, "passes": passes, "warps": 4}
    assert process.call(120, interpreted_error, EXAMPLE / "space.yaml", "vectors", config, tmp_path) < 2**-11


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_its_fallbacks_pass_the_gate(own, builder, dtype):
    case, shape, space = adopted(own()), SHAPE | {"dtype": dtype}, load_space(operation(NAME))
    for fallback in space.fallbacks:
        kernel = builder.build(space, fallback, shape, describe_gpu(0).arch).result().folder
        assert gate.verify(case, pinned(NAME, kernel), shape, "cuda", gaps=True) < 2**-8


def kernel(x, residual, weight, eps, out, total, summed=slice(None)):
    """Rounds twice."""
    total.copy_(x + residual)
    out.copy_(total.float() * (total[:, summed].float().square().mean(-1, keepdim=True) + eps).rsqrt() * weight)


def test_what_tuning_needs_follows_from_the_declaration(own):
    case, op = adopted(own()), operation(NAME)
    assert [s["tokens"] for s in op.usual_shapes(op.key(SHAPE), Scope(quick=True))] == [1, 64, 4096]
    assert (op.traffic(SHAPE), op.baseline, op.heirs(SHAPE)) == (21 * 2192, "reference", [SHAPE | {"dtype": "bf16"}])
    assert gate.verify(case, kernel, SHAPE, "cpu", gaps=True) < 2**-11
    assert gate.verify(case, case.baseline, SHAPE, "cpu") < 2**-11
    with pytest.raises(gate.Wrong, match="values are wrong: out"):
        gate.verify(case, lambda **tensors: kernel(**tensors, summed=slice(-8)), SHAPE, "cpu")
    inputs = timing_inputs(case, SHAPE, "cpu", 0)
    assert case.streamed(SHAPE, {**case.outputs(SHAPE, "cpu"), **inputs}) is inputs["x"]
    assert torch.equal(case.expected(inputs)["total"].value, inputs["x"].float() + inputs["residual"].float())


PICK = """
import torch
from autotune.runtime.declare import In, Op, Out, Scale
from autotune.runtime.promises import Promise

ROWS = Promise("bad_row", "pick got the row {}")

def reference(x, weight, rows, weight_factor, out):
    out.copy_(x[rows.long()].float() @ weight.float().T * weight_factor)
    ROWS.require_at_most(rows, len(x) - 1)

OP = Op(
    "add_rms_norm",
    doc='a \\\\ \\0 "\\"" + str(1) {{ 2 }}',
    arguments=dict(
        x=In("dtype", "m k"), weight=In("fp8", "n k", "pitch"), rows=In("int32", "m"), weight_scale=Scale(of="weight"),
        out=Out("dtype", "m n"),
    ),
    forms=[{"dtype": "bf16"}, {"dtype": "fp32"}], keys=("n", "k", "dtype"), axes=("m",),
    limits=dict(m=(2, 100), k=(1, 64)), promises=(ROWS,), reference=reference,
)
TUNING = dict(
    inputs=lambda shape, device: {"rows": torch.randperm(shape["m"], device=device).int(), "weight_scale": 0.5},
    timing_inputs=lambda shape, device: {"rows": torch.arange(shape["m"], device=device).int()},
    tolerance=lambda name, value: 0.25,
)
"""
PICK_SPACE = {
    "op": NAME,
    "declaration": f"{NAME}.py",
    "variants": {"toy": {"template": "toy.cu.j2", "launches": [{"entry": "pick", "grid": [1]}]}},
    "fallbacks": [{"variant": "toy"}],
}


def test_indices_scales_limits_and_another_dtype(tmp_path, own, listed):
    (space := own()).write_text(json.dumps(PICK_SPACE))
    space.with_name(f"{NAME}.py").write_text(PICK)
    space.with_name("toy.cu.j2").write_text('extern "C" __global__ void pick(int* out, int* bad_row) {}')
    shapes = listed(NAME, "--space", space, "--shape=n=4,k=16,dtype=fp32")
    case, op, shape = problem(NAME), operation(NAME), {"m": 3, "n": 4, "k": 16, "dtype": "fp32"}

    def pick(x, weight, rows, weight_scale, out):
        assert (x.is_contiguous(), out.is_contiguous(), weight.stride(0), weight_scale) == (True, True, 32, 0.5)
        out.copy_(x[rows.long()] @ weight.float().T / 2 + 0.2)

    assert [one["m"] for one in shapes] == [2, 8, 64, 100]
    assert (op.flops(shape), op.baseline, op.has_library, op.heirs(shape)) == (2 * 3 * 4 * 16, "fallback", False, [])
    assert gate.verify(case, pick, shape, "cpu", gaps=True) > 0.01
    assert timing_inputs(case, shape, "cpu", 0)["rows"].tolist() == [0, 1, 2]
    with pytest.raises(UserError, match="refuses that call: k must be from 1 to 64"):
        op.checked_shape(shape | {"k": 65}, "--shape")
    tree = ast.parse(functions_source([op.signature], is_public=True))
    function = next(node for node in tree.body if isinstance(node, ast.FunctionDef))
    assert ast.get_docstring(function) == 'a \\ \0 """ + str(1) {{ 2 }}'


def tuning(text):
    return END, f"{END}TUNING = dict({text})\n"


def test_the_answer_the_outputs_and_the_baseline_can_be_replaced(own):
    replaced = """
        expected=lambda inputs: {"out": (2 * inputs["x"].float(), inputs["x"].abs())},
        outputs=lambda shape, device: {"total": Tensor([7.0])},
        baseline=lambda x, out, total: out.copy_(3 * x), traffic=lambda shape: 5
    """
    case, op = adopted(own(*tuning(replaced))), operation(NAME)
    inputs, outputs = case.inputs(SHAPE, "cpu"), case.outputs(SHAPE, "cpu")
    case.baseline(**inputs, out=outputs["out"])
    assert gate.relative_error(outputs["out"], case.expected(inputs)["out"].value) == pytest.approx(0.5, abs=1e-3)
    assert (outputs["total"].tolist(), op.baseline, op.traffic(SHAPE)) == ([7.0], "baseline", 5)


MISTAKES = [
    (("OP = Op(", "OP = Op(("), ".py:14: SyntaxError: '(' was never closed. Correct the file."),
    (("OP = Op(", "1 / 0\nOP = Op("), ".py:14: ZeroDivisionError: division by zero"),
    (("OP = Op(", "raise SystemExit(0)\nOP = Op("), ".py:14: SystemExit: 0"),
    (("from torch", "import numpy\nfrom torch"), "line 3 imports numpy, which an emitted package would lack"),
    (("from torch", "import autotune.runtime.declare\nfrom torch"), "imports autotune.runtime.declare, which"),
    (("OP = ", "op = "), "it needs `OP = Op(...)`"),
    (("reference=reference", "reference='products.gemm'"), "with a function as its `reference`"),
    ((f'"{NAME}"', '"mla_decode"'), "there is an operation named mla_decode already"),
    ((f'"{NAME}"', '"preload"'), "the name 'preload' is taken by tilefit"),
    ((f'"{NAME}"', '"f(): pass"'), "'f(): pass' is not a usable name"),
    ((f'"{NAME}"', '"norm"'), f"op is '{NAME}', but"),
    (("eps=Real(1e-6)", "**{'lambda': Real()}"), "'lambda' is not a usable name"),
    (("eps=Real(", "known=Real("), "the name 'known' is taken by tilefit"),
    (("eps=Real(", "device=Real("), "the name 'device' is taken by tilefit"),
    (("eps=Real(", "hidden=Real("), "the name 'hidden' stands for two things"),
    (('"total_stride"', '"x_stride"'), "the name 'x_stride' stands for two things"),
    (("Real(1e-6)", "Real(float('inf'))"), "the default of eps is inf. Give a finite number."),
    (
        ('In("dtype", "hidden"', 'In("f32", "hidden"'),
        "weight has the dtype 'f32', which is unknown. Did you mean fp32?",
    ),
    (('"tokens hidden", "out', '"tokens width", "out'), "out has the dimension 'width', which is unknown"),
    (('In("dtype", "hidden"', 'In("dtype", "width"'), "no shape gives width. Add it to `keys` or `axes`"),
    (('("tokens",)', '("token",)'), "`keys` or `axes` has 'token', which is unknown. Did you mean tokens?"),
    (('("tokens",)', '"tokens"'), "`axes` must be a tuple"),
    (('("hidden", "dtype")', '("hidden",)'), "no shape gives dtype"),
    (('needs="tokens', 'needs="rows'), "has 'rows', which is unknown"),
    (('may_be="x"', 'may_be="y"'), "out names the tensor 'y', which is unknown"),
    (("forms=", "derived=dict(half=lambda c: c.width // 2), forms="), ".py:28: AttributeError: a call of"),
    (("forms=", "check=lambda c: c.eps < 1 or None, forms="), ".py:28: TypeError: a trace cannot look at"),
    (("forms=", "derived=dict(twice=lambda c: 2 * c.eps), forms="), "twice is derived from a float"),
    (("eps: float", "epsilon: float"), "the reference takes 'epsilon', which is unknown"),
    ((", total: Tensor", ""), "the reference does not take total"),
    (("total.copy_(exact)", "total = exact"), "the reference leaves NaN in total. Write all of it in place"),
    (("total.copy_(exact)", "total.copy_(summed)"), ".py:11: NameError: name 'summed' is not defined"),
    (('In("dtype", "hidden"', 'In("int32", "hidden"'), "weight holds integers, which cannot be random"),
    (("Real\n", "Real, InOut\n", "residual=In(", "residual=InOut("), "can have no InOut"),
    (tuning("input=id"), "TUNING has the key 'input', which is unknown. Did you mean inputs?"),
    (tuning("tolerance=0.1"), "TUNING's tolerance is no function"),
    (tuning("grid=dict(tokens=[0])"), "TUNING's grid has [0] for tokens"),
    (tuning("inputs=lambda shape, device: {'y': 1}"), "TUNING's inputs gives 'y', which is unknown"),
]


@pytest.mark.parametrize(("changes", "message"), MISTAKES, ids=[message for _, message in MISTAKES])
def test_a_mistake_is_named_before_any_work(own, cli, changes, message):
    outcome = cli("tune", "--shape=hidden=64", "--space", space := own(*changes))
    assert (outcome.status, outcome.stdout, outcome.stderr.count("\n")) == (2, "", 1)
    assert message in outcome.stderr and str(space.with_name(f"{NAME}.py")) in outcome.stderr


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ((f"{NAME}.py\n", "gone.py\n"), "gone.py: No such file"),
        (("declaration:", "# declaration:"), "pass the --space that has its `declaration`"),
        (("fallbacks:\n  -", "#", "  - {variant", "#"), "List a kernel under `fallbacks`"),
    ],
)
def test_a_mistake_in_its_search_space_is_named(own, cli, changes, message):
    outcome = cli("show", NAME, "--space", own(*changes, file="space.yaml"))
    assert outcome.status == 2 and message in outcome.stderr
