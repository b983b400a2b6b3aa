"""The emitted package as its users meet it, on CPU tensors."""

import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import autotune
from tests.packages import load_alone
from tests.samples import H100, contents, fresh, link_server_environment, row, write_results

X = torch.tensor([[1, 2, 3], [4, 5, 6]], dtype=torch.bfloat16)
WEIGHT = torch.tensor([[1, 0, 0], [0, 1, 1], [1, -1, 2], [0, 0, 0]], dtype=torch.bfloat16)
PRODUCT = [[1, 5, 5, 0], [4, 11, 11, 0]]

SERVER = """
import importlib, sys
sys.path[:0] = sys.argv[2:]
import torch
kernels = importlib.import_module(sys.argv[1])
importlib.import_module(f"{sys.argv[1]}.runtime.launcher")
print(kernels.qkv_a_gemm(torch.ones(1, 3).half(), torch.full((2, 3), 2).half()).tolist())
print(kernels.scratch_bytes("qkv_a_gemm", m=8, n=2112, k=7168))
print([name for name in ("autotune", "triton", "jinja2", "yaml", "optuna", "numpy") if importlib.util.find_spec(name)])
"""


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return write_results(tmp_path_factory.mktemp("results"), fresh([row(64)]))


@pytest.fixture(scope="module")
def kernels(results):
    return load_alone(results)


def test_the_built_package_runs_with_only_torch_and_cuda_bindings(kernels, tmp_path):
    project, built, site = Path(kernels.__file__).parent.parent, tmp_path / "built", tmp_path / "site"
    shutil.copytree(project, tmp_path / "project")
    build = [sys.executable, "-c", "import setuptools; setuptools.setup()", "-q", "build", "--build-lib", built]
    subprocess.run(build, cwd=tmp_path / "project", check=True)
    assert contents(built / kernels.__name__) == contents(project / kernels.__name__)

    serve = [sys.executable, "-I", "-S", "-c", SERVER, kernels.__name__, built, link_server_environment(site)]
    run = subprocess.run(serve, capture_output=True, text=True)
    assert run.stdout.splitlines() == ["[[6.0, 6.0]]", "0", "[]"], run.stderr


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_product_has_the_inputs_dtype_and_no_gradient(kernels, dtype):
    out = kernels.qkv_a_gemm(X.to(dtype), torch.nn.Parameter(WEIGHT.to(dtype)), static_weight=True)
    assert (out.tolist(), out.dtype, out.requires_grad) == (PRODUCT, dtype, False)


def test_the_function_can_be_saved_by_name(kernels):
    assert pickle.loads(pickle.dumps(kernels.qkv_a_gemm)) is kernels.qkv_a_gemm


def test_sums_are_kept_in_float32(kernels):
    x = torch.tensor([[60000, 60000, 1, -60000, -60000]], dtype=torch.float16)
    assert kernels.qkv_a_gemm(x, torch.ones_like(x)).item() == 1


def test_out_may_be_a_slice_and_nothing_around_it_changes(kernels):
    buffer = torch.full((2, 9), 7, dtype=torch.bfloat16)
    buffer[:, :3] = X
    out = buffer[:, 4:8]
    assert kernels.qkv_a_gemm(buffer[:, :3], WEIGHT, out=out) is out
    assert buffer.tolist() == [[*x, 7, *product, 7] for x, product in zip(X.tolist(), PRODUCT, strict=True)]


@pytest.mark.parametrize(("m", "n", "k"), [(0, 4, 3), (2, 0, 3), (2, 4, 0)])
def test_a_size_of_zero_gives_zeros(kernels, m, n, k):
    out = torch.full((m, n), torch.nan, dtype=torch.bfloat16)
    assert torch.equal(kernels.qkv_a_gemm(X[:m, :k], WEIGHT[:n, :k], out=out), torch.zeros_like(out))


def test_scratch_bytes_names_an_unknown_operation(kernels):
    with pytest.raises(ValueError, match=r"op must be one of .*qkv_a_gemm.*, not 'gemm'"):
        kernels.scratch_bytes("gemm", m=1)


def test_scratch_bytes_takes_sizes_in_place_of_a_derived_axis_and_any_spelling_of_a_cache(kernels):
    sizes = {"batch": 4, "kv_len": 131072}
    needs = {
        kernels.scratch_bytes("mla_decode", heads=16, q_len=2, kv_dtype="fp8", **sizes),
        kernels.scratch_bytes("mla_decode", heads=32, page_size=16, kv_dtype=torch.uint8, **sizes),
    }
    assert len(needs) == 1 and 0 < needs.pop() <= 64 << 20
    with pytest.raises(TypeError, match="lacks heads"):
        kernels.scratch_bytes("mla_decode", **sizes)
    with pytest.raises(ValueError, match="kv_dtype must be bf16 or fp16 or fp8, not 'int8'"):
        kernels.scratch_bytes("mla_decode", heads=16, kv_dtype="int8", **sizes)


def test_one_compiled_graph_serves_every_batch(kernels):
    def layer(x, weight, buffer):
        kernels.qkv_a_gemm(x, weight, out=buffer[:, 1:5])
        return kernels.qkv_a_gemm(x, weight, static_weight=True) + 1

    compiled, weight = torch.compile(layer, fullgraph=True, backend="aot_eager"), torch.nn.Parameter(WEIGHT)
    for copies, stance in [(1, "default"), (3, "default"), (5, "fail_on_recompile")]:
        buffer = X.new_zeros(2 * copies, 6)
        with torch.compiler.set_stance(stance):
            out = compiled(X.repeat(copies, 1), weight, buffer)
        assert (out - 1).tolist() == PRODUCT * copies
        assert buffer.tolist() == [[0, *product, 0] for product in PRODUCT] * copies


def test_load_gives_one_module_for_each_table(kernels, results, tmp_path, shipped):
    other = autotune.load(str(write_results(tmp_path, fresh([row(128)]))))
    assert autotune.load(results) is kernels is not other
    assert other.qkv_a_gemm(X, WEIGHT).tolist() == PRODUCT


def test_load_ignores_an_unrelated_results_and_lays_a_users_rows_over_the_shipped(tmp_path, monkeypatch, shipped):
    def sizes(kernels):
        catalog = kernels.table.QKV_A_GEMM
        return [[row.up_to["m"] for row in one[H100][0].rows] for one in (catalog.tables, catalog.own) if one]

    monkeypatch.chdir(tmp_path)
    write_results(shipped, fresh([row(64)]))
    Path("results").mkdir()
    Path("results/eval.json").write_text("{}")
    assert sizes(autotune.load()) == [[64]]

    write_results(Path("results"), [row(8), row(16, "retired")])
    with pytest.warns(UserWarning) as warned:
        assert sizes(autotune.load()) == [[64], [8, 16]]
    gone, stale = (str(warning.message) for warning in warned)
    assert (
        "1 of 2 rows of h100-sxm/qkv_a_gemm are gone" in gone
        and "1 of 2 rows of h100-sxm/qkv_a_gemm are stale" in stale
    )
