import importlib
import os

import pytest

from autotune.emit.cached import import_package
from autotune.ops import operation
from autotune.paths import SHIPPED_RESULTS
from autotune.tables.format import Result, Table
from autotune.tables.narrowing import narrowed
from autotune.workloads.models import deploy
from tests.samples import A100, H100, HEADER, OP, contents, fresh, row, write_results, write_space


@pytest.fixture(autouse=True)
def visible_gpu(tmp_path, monkeypatch):
    """An nvidia-smi that lists no card, until a test writes one."""
    script = tmp_path / "bin" / "nvidia-smi"
    script.parent.mkdir()
    script.write_text("#!/bin/sh\necho compute_cap\n")
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(script.parent), prepend=os.pathsep)
    return script


@pytest.fixture
def emit(cli, tmp_path, shipped):
    space, results = write_space(tmp_path / "space"), tmp_path / "results"
    write_results(results, fresh([row(8, "tiny", {"tile": 8}), row(64), row(64, n=576, k=2048)], space))
    write_results(results, fresh([row(64)], gpu=A100), A100)

    def run(*more, results=results, out=tmp_path / "out"):
        return cli("emit", OP.name, "--space", space, "--results", results, "--out", out, *more)

    return run


def test_emitting_twice_gives_the_same_bytes_from_any_cache(emit, tmp_path, monkeypatch):
    assert emit()[::2] == (0, "")
    first = contents(tmp_path / "out")
    assert emit().status == 0
    monkeypatch.setenv("TILEFIT_CACHE", str(tmp_path / "another cache"))
    assert emit(out=tmp_path / "again").status == 0
    assert contents(tmp_path / "out") == contents(tmp_path / "again") == first
    assert first["mla_kernels/kernels/sm_90/qkv_a_gemm/tiny.tile8.fp16/fill.cubin"].startswith(b"\x7fELF")
    assert not [path for path, data in first.items() if bytes(tmp_path) in data]


@pytest.mark.parametrize(
    ("options", "rows", "archs"),
    [
        ("", 4, ["sm_80", "sm_90"]),
        ("--gpu h100-sxm", 3, ["sm_90"]),
        ("--gpu h100-sxm --model deepseek-v2-lite --arch sm_120", 1, ["sm_90", "sm_120"]),
        ("--gpu h100-sxm --model glm-5 --arch 90a", 0, ["sm_90"]),
    ],
)
def test_options_narrow_the_rows_and_add_architectures(emit, options, rows, archs):
    summary = emit("--json", *options.split()).json()
    assert (summary["rows"], summary["archs"]) == (rows, archs)


@pytest.mark.parametrize(
    ("options", "warns"),
    [
        ("--gpu h200", True),
        ("--gpu h200 --model deepseek-v3", False),
        ("--gpu h200 --gpu h100-sxm", False),
        ("--gpu h100-sxm", False),
        ("", False),
    ],
)
def test_leaving_out_a_card_that_would_lend_rows_gets_a_warning(emit, tmp_path, options, warns):
    h200 = H100._replace(name="NVIDIA H200")
    write_results(tmp_path / "results", fresh([row(8), row(64)], gpu=h200), h200)

    outcome = emit(*options.split())

    assert outcome.status == 0
    assert ("h100-sxm has rows of qkv_a_gemm" in outcome.stderr and "Add `--gpu h100-sxm`" in outcome.stderr) == warns
    assert "a100" not in outcome.stderr


def test_a_damaged_table_stops_only_a_package_that_includes_its_card(emit, tmp_path):
    [table] = (tmp_path / "results").glob("a100*/*.json")
    table.write_text("{")
    h200 = H100._replace(name="NVIDIA H200")
    write_results(tmp_path / "results", fresh([row(64)], gpu=h200), h200)

    outcome = emit("--gpu", "h200")

    assert outcome.status == 0 and f"warning: {table}" in outcome.stderr and "Add `--gpu h100-sxm`" in outcome.stderr
    assert emit().status == 2


def test_the_package_knows_how_many_heads_each_card_was_tuned_for(cli, tmp_path):
    name, out = "two_cards", tmp_path / "out"
    assert cli("emit", "indexer_logits", f"--results={SHIPPED_RESULTS}", "--out", out, "--name", name).status == 0
    import_package(out / name)

    tables = importlib.import_module(f"{name}.table").INDEXER_LOGITS.tables

    assert [[group.heads for group in groups] for groups in tables.values()] == [[64], [64]]


def test_an_operation_with_no_table_gets_fallbacks_for_the_cards_of_the_others(cli, tmp_path, shipped):
    results = write_results(tmp_path / "results", fresh([row(64)]))

    outcome = cli(
        "emit", OP.name, "mla_gen_pre", "--model=deepseek-v3", "--results", results, "--out", tmp_path / "out"
    )

    assert outcome.status == 0 and "mla_gen_pre has no rows for k=128,n=512" in outcome.stderr
    assert [path for path in contents(tmp_path / "out") if "kernels/sm_90/mla_gen_pre/" in path]


def test_a_16_bit_model_keeps_the_rows_that_were_tuned_for_it_with_fp8_weights():
    op, model = operation("fp8_block_gemm"), deploy("glm-4.7-flash")
    rows = [Result({"m": 8, "n": n, "k": 2048}, "portable", "triton", {}, 1, 1, 1) for n in (1344, 64)]

    assert narrowed(op, Table(format=1, op=op.name, gpu=H100, rows=rows), [model]).rows == rows[:1]


def test_a_visible_gpus_architecture_is_added(emit, visible_gpu):
    visible_gpu.write_text("#!/bin/sh\necho compute_cap; echo 8.9; echo 7.5\n")
    assert emit("--json").json()["archs"] == ["sm_80", "sm_89", "sm_90"]


def test_stale_rows_are_emitted_with_a_warning_and_a_new_version(emit, tmp_path):
    emit()
    before = (tmp_path / "out" / "pyproject.toml").read_text()
    outcome = emit("--space", write_space(tmp_path / "edited", header=HEADER.replace("3", "4")))
    assert outcome.status == 0 and "1 of 3 rows of h100-sxm/qkv_a_gemm are stale" in outcome.stderr
    assert (tmp_path / "out" / "pyproject.toml").read_text() != before


def test_a_cards_name_stays_text_in_generated_code(emit, tmp_path):
    name = "\"\"\"'''\\\nraise SystemExit  # {{ 7 * 7 }} $x \N{MICRO SIGN}"
    results = write_results(tmp_path / "odd", [row(8)], gpu=H100._replace(name=name)._asdict())
    assert emit("--name", "oddly_named", results=results).status == 0
    import_package(tmp_path / "out" / "oddly_named")
    assert [gpu.name for gpu in importlib.import_module("oddly_named.table").QKV_A_GEMM.own] == [name]


def test_a_stray_file_in_a_kernels_cache_folder_is_not_shipped(emit, tmp_path, monkeypatch):
    monkeypatch.setenv("TILEFIT_CACHE", str(tmp_path / "cache"))
    emit("--gpu=h100-sxm")
    before = contents(tmp_path / "out")
    for folder in (tmp_path / "cache" / "kernels").iterdir():
        (folder / "__pycache__").mkdir()
        (folder / "old.cubin").write_text("mine")

    assert emit("--gpu=h100-sxm").status == 0 and contents(tmp_path / "out") == before


def test_a_chip_that_lacks_a_models_rows_is_named_though_another_has_them(emit):
    warnings = emit("--model=deepseek-v2-lite").stderr
    assert f"no rows for n=576,k=2048,dtype=bf16 on {A100.name}" in warnings and H100.name not in warnings
