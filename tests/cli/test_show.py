import functools
import io
import subprocess
import sys

import pytest

from autotune.paths import PACKAGE, SHIPPED_RESULTS
from tests.samples import A100, assert_refused, row, write_results, write_space


@pytest.fixture
def show(cli, tmp_path, shipped):
    write_results(tmp_path, [row(16, "tiny", {"tile": 8}), row(4096, time_us=200, baseline_us=200)])
    write_results(tmp_path, [row(4096)], A100)
    return functools.partial(cli, "show", "--results", tmp_path, "--space", write_space(tmp_path))


def test_the_table_has_a_line_for_each_row(show, tmp_path):
    assert [line.split() for line in show("--gpu", "h100-sxm").stdout.splitlines()[2:]] == [
        ["m=16,n=2112,k=7168,dtype=bf16", "10.00", "12.50", "1.25", "9.00", "tiny.tile8", f"{tmp_path}/"],
        ["m=4096,n=2112,k=7168,dtype=bf16", "200.00", "200.00", "1.00", "9.00", "cublas", f"{tmp_path}/"],
    ]


def test_json_lists_every_cards_rows(show):
    listed = [(entry["gpu"], entry["shape"]["m"]) for entry in show("qkv_a_gemm", "--json").json()]
    assert listed == [("a100-sxm4-80gb", 4096), ("h100-sxm", 16), ("h100-sxm", 4096)]


@pytest.mark.parametrize(
    ("shape", "kernel", "reason"),
    [
        ("m=9,n=2112,k=7168", "tiny.tile8", "m=9 rounds up to the row m=16"),
        ("K=7168, N=2112, M=16, dtype=float16", "tiny.tile8", "dtype=bf16 it took 10.0 us"),
        ("m=5000,n=2112,k=7168", "cublas", "is clamped to the row m=4096"),
        ("m=9,n=64,k=64", "cublas", "has no row for n=64,k=64"),
    ],
)
def test_a_shape_gets_its_kernel_and_the_reason(show, shape, kernel, reason):
    text = show("--gpu", "h100-sxm", "--shape", shape).stdout
    assert text.splitlines()[0].endswith(f"on h100-sxm: {kernel}") and reason in text
    assert [answer["kernel"] for answer in show("--shape", shape, "--json").json()] == ["cublas", kernel]


@pytest.mark.parametrize(
    ("op", "shape", "card"),
    [
        ("topk_indices", "tokens=1,kv_len=32768,k=512", "NVIDIA H200"),
        ("sparse_mla", "heads=16,tokens=1,k=2048", "NVIDIA H200"),
        ("sparse_mla", "heads=128,tokens=1,k=2048", "NVIDIA H100 80GB HBM3"),
        ("mla_decode", "heads=16,q_len=8,batch=8,kv_len=1024", "NVIDIA H200"),
        ("mla_decode", "heads=128,batch=8,kv_len=1024", "NVIDIA H100 80GB HBM3"),
        ("mla_prefill", "heads=128,batch=1,q_len=4096", "NVIDIA H100 80GB HBM3"),
        ("qkv_a_gemm", "m=8,n=2624,k=6144", "NVIDIA H100 80GB HBM3"),
    ],
)
def test_a_card_is_shown_the_rows_that_the_package_borrows_for_it(cli, op, shape, card):
    [answer] = cli("show", op, "--gpu=h200", f"--shape={shape}", f"--results={SHIPPED_RESULTS}", "--json").json()

    assert answer["gpu"] == "h200" and answer["row"] and answer["why"][0].endswith(f"of {card}")


def test_a_key_with_inherited_rows_borrows_for_more_heads_too(cli):
    shape = "heads=20,batch=128,kv_len=4096,page_size=1,dtype=fp16"
    shown = cli("show", "mla_decode", "--gpu=h200", f"--shape={shape}", f"--results={SHIPPED_RESULTS}", "--json")

    [answer] = shown.json()
    assert answer["gpu"] == "h200" and answer["row"]
    assert "borrows the rows of" in answer["why"][0] and answer["why"][1].endswith("of NVIDIA H100 80GB HBM3")


def test_a_name_that_the_terminal_cannot_encode_is_escaped(show, tmp_path, monkeypatch):
    write_results(tmp_path, [row(8)], A100._replace(name="Größe"))
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert show().status == 0 and rb"Gr\xf6\xdfe" in terminal.buffer.getvalue()


def test_source_is_the_rendered_template(show):
    text = show("--shape", "m=9,n=2112,k=7168", "--source").stdout
    assert "out[threadIdx.x] = kValue * 8;" in text and "The vendor library serves this call" in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--source"], "Say which, as in --shape"),
        (["--shape", "m=8"], "lacks n and k"),
        (["--shape", "m=8,m=9,n=8,k=8"], "Give each size once"),
        (["--shape", "m=-8,n=8,k=8"], "m is '-8'. Give a whole number"),
        (["--shape", "m=8,n=8,k=8,dtype=fp8"], "unknown dtype 'fp8'"),
        (["--gpu", "h100"], "Did you mean h100-sxm?"),
    ],
)
def test_a_bad_option_is_refused(show, arguments, message):
    assert_refused(show(*arguments), message)


@pytest.mark.parametrize("asked", ["--shape=m=1,n=8,k=8", "--model=deepseek-v3"])
def test_show_loads_none_of_the_slow_libraries(tmp_path, asked):
    command = [sys.executable, "-X", "importtime", "-m", "autotune", "show", asked, "--results"]
    run = subprocess.run([*command, write_results(tmp_path, [row(8)])], cwd=PACKAGE.parent, capture_output=True)
    imported = {line.split()[-1] for line in run.stderr.decode().splitlines()}
    assert run.returncode == 0 and "typer" in imported
    assert not imported & {"torch", "triton", "optuna"}
