"""Each command answers bad input with one message and status 2, and changes no file."""

import io
import os
import subprocess
import sys
from pathlib import Path

import pytest

from autotune.paths import PACKAGE
from tests.samples import TEMPLATE, assert_refused, contents, row, table_path, write_results, write_space

EMIT, CHECK, SHOW = "emit qkv_a_gemm --out out", "check --static", "show --shape m=8,n=8,k=8"
CASES = [
    ([EMIT, CHECK, "bench"], "--model deepseek-v33", ["unknown model 'deepseek-v33'", "Did you mean deepseek-v3?"]),
    ([EMIT, CHECK, "bench"], "--model gone/config.json", ["cannot read gone/config.json: No such file"]),
    ([EMIT, CHECK, "bench"], "--model cut.json", ["cut.json:1: not valid JSON", "Correct or restore"]),
    ([EMIT, CHECK, SHOW, "bench"], "mla_decod", ["unknown operation 'mla_decod'", "qkv_a_gemm"]),
    ([EMIT, CHECK, SHOW, "bench"], "--results gone", ["gone is not a folder"]),
    ([EMIT, CHECK, SHOW, "bench"], "--results damaged", ["qkv_a_gemm.json:1: not valid JSON"]),
    ([EMIT, CHECK, SHOW, "bench"], "--space tabs.yaml", ["tabs.yaml:3: not valid YAML"]),
    ([EMIT, CHECK, SHOW, "bench"], "--space empty.yaml", ["the search space is empty", "Add an `op`"]),
    ([EMIT], "--model glm-5", ["has no rows for that model", "tilefit tune"]),
    ([EMIT], "--arch sm_110", ["--arch sm_110 is not supported", "sm_80"]),
    ([EMIT], "--arch hopper", ["unknown --arch 'hopper'", "sm_90"]),
    ([EMIT], "--name ../up", ["--name '../up' cannot be imported"]),
    ([EMIT], "--name torch", ["would hide the module"]),
    (["emit"], "--out cut.json/out", ["cannot write to cut.json/out: Not a directory", "Give --out"]),
    (["emit"], "--out cut.json", ["cannot write to cut.json"]),
    (["emit"], "--out results", ["holds files that `tilefit emit` did not write"]),
]


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch, shipped):
    monkeypatch.chdir(tmp_path)
    write_results(tmp_path / "results", [row(8)])
    table_path(write_results(tmp_path / "damaged", [])).write_text('{"format": 1, "op"')
    (tmp_path / "cut.json").write_text('{"hidden_size": 71')
    (tmp_path / "tabs.yaml").write_text("op: qkv_a_gemm\nvariants:\n\tmine: {}\n")
    (tmp_path / "empty.yaml").write_text("# Nothing yet.\n")
    before = contents(tmp_path)
    yield
    assert contents(tmp_path) == before
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("line", "phrases"),
    [
        pytest.param(f"{command} {options}", phrases, id=f"{command.split()[0]} {options}")
        for commands, options, phrases in CASES
        for command in commands
    ],
)
def test_bad_input(cli, line, phrases):
    assert_refused(cli(*line.split()), *phrases)


@pytest.mark.parametrize("command", [EMIT, CHECK])
def test_an_unwritable_cache(cli, command, monkeypatch):
    monkeypatch.setenv("TILEFIT_CACHE", "cut.json/cache")
    assert_refused(cli(*command.split()), "Not a directory", "Set TILEFIT_CACHE")


def test_a_row_whose_own_config_does_not_compile_emits_nothing(cli, tmp_path_factory):
    space = write_space(tmp_path_factory.mktemp("space"), TEMPLATE + "static_assert({{ tile }} > 8);")
    results = write_results(space.parent, [row(8, "tiny", {"tile": 8})])
    assert_refused(cli(*EMIT.split(), "--space", space, "--results", results), "tiny.tile8.bf16 does not compile")


@pytest.mark.parametrize("command", [EMIT, CHECK, "tune --shape n=8,k=8 --dry-run"])
def test_a_typo_in_a_template_that_no_row_names_gets_the_compilers_error(cli, tmp_path_factory, command):
    space = write_space(tmp_path_factory.mktemp("space"), TEMPLATE.replace("threadIdx", "threadIndex"))
    assert_refused(
        cli(*command.split(), "--space", space), "variants.tiny does not compile", '"threadIndex" is undefined'
    )


def test_a_full_disk_is_reported_with_the_path(cli, tmp_path_factory, monkeypatch):
    page = tmp_path_factory.mktemp("site") / "page.html"
    page.symlink_to("/dev/full")
    assert_refused(cli("report", "--out", page), f"{page}: No space left on device")

    with Path("/dev/full").open("wb", buffering=0) as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", io.TextIOWrapper(full, write_through=True))
        assert_refused(cli("show"), "standard output: No space left on device")


@pytest.mark.parametrize("command", ["bench", "check"])
def test_no_gpu(command):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(PACKAGE.parent)}
    run = subprocess.run([sys.executable, "-m", "autotune", command], env=environment, capture_output=True, text=True)
    assert (run.returncode, run.stdout) == (2, "")
    assert "GPU" in run.stderr.partition("error: ")[2] and "Traceback" not in run.stderr
