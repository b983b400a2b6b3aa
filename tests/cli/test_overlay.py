"""The commands, with a user's folder over shipped tables."""

import json
import shutil
from pathlib import Path

import pytest

from autotune.emit.cached import import_package
from autotune.paths import SHIPPED_RESULTS
from tests.fake_gpu.card import TOP
from tests.samples import H100, OP, TEMPLATE, contents, fresh, row, write_results, write_space

TINY = "tiny", {"tile": 8}


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")


@pytest.fixture
def space(tmp_path):
    return f"--space={write_space(tmp_path / 'space', TEMPLATE + 'static_assert({{ tile }} < 32);')}"


def test_one_tuned_shape_leaves_the_real_shipped_tables_in_force(cli):
    def served(sizes):
        [answer] = cli("show", "mla_decode", "--gpu=h100-sxm", f"--shape={sizes},kv_dtype=fp8", "--json").json()
        return answer

    tuned, other = "heads=18,q_len=2,batch=256,kv_len=4096", "heads=128,batch=32,kv_len=4096"
    before, rows = served(other), cli("show", "--json").json()
    planned = cli("tune", "mla_decode", f"--shape={tuned},kv_dtype=fp8", "--dry-run", "--json").json()
    own = [served(tuned)["row"] | {"shape": job["shape"]} for job in planned]
    path = Path("results/h100-sxm/mla_decode.json")
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps({"format": 1, "op": "mla_decode", "gpu": H100._asdict(), "rows": own}))

    assert served(other) == before and before["origin"] == "shipped"
    assert served(tuned)["origin"] == "results/" and "that row is yours, from results/" in served(tuned)["why"]
    after = cli("show", "--json").json()
    assert [entry for entry in after if entry["origin"] == "shipped"] == rows and len(after) == len(rows) + 2


@pytest.mark.parametrize("path", ["results", "results/eval.json", "results/run 1/metrics.json"])
def test_an_unrelated_results_changes_nothing(cli, shipped, path):
    def answers():
        commands = "show", "check --static", "emit qkv_a_gemm --out out", "report --out page.html"
        return [cli(*command.split())[:2] for command in commands], contents(Path("out"))

    write_results(shipped, fresh([row(64)]))
    before = answers()
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text('{"accuracy": 0.9}')

    assert answers() == before and [status for status, _ in before[0]] == [0] * 4


def test_a_copy_of_the_shipped_tables_is_not_taken_for_a_users(cli):
    before = cli("show", "--json").json()
    shutil.copytree(SHIPPED_RESULTS, "results")
    assert cli("show", "--json").json() == before


def test_show_report_and_emit_count_both_and_check_and_diff_only_the_users(cli, shipped, space):
    write_results(shipped, fresh([row(8), row(64), row(64, n=576, k=2048)]))
    write_results(Path("results"), fresh([row(8, *TINY), row(32, *TINY)], Path(space.partition("=")[2])))

    listed = [(one["shape"]["m"], one["variant"], one["origin"]) for one in cli("show", "--json").json()]
    emitted = cli("emit", OP.name, space, "--out=out", "--name=overlaid", "--json")

    cublas, tiny = ("cublas", "shipped"), ("tiny", "results/")
    assert listed == [(64, *cublas), (8, *tiny), (32, *tiny), (64, *cublas)]
    assert cli("report", "--out=page.html", "--json").json()["rows"] == 4
    assert (emitted.json()["rows"], emitted.json()["own_rows"], emitted.stderr) == (4, 2, "")
    kernels = import_package(Path("out/overlaid").absolute())
    assert [kernels.scratch_bytes(OP.name, m=m, n=2112, k=7168) for m in (32, 33)] == [8 * 32 * 2112 * 4, 0]
    for named in ([], ["--results=results"]):
        assert cli("check", "--static", space, "--json", *named).json()["counts"] == {"ok": 2}
    assert cli("diff", shipped, "results", "--json").json()["counts"] == {"went": 2, "same": 1, "came": 1}


@pytest.mark.parametrize("gone", [("retired", {}), ("tiny", {"tile": 5}), ("tiny", {"tile": 32})])
def test_a_row_whose_kernel_is_gone_never_stops_emit(cli, shipped, space, gone):
    write_results(shipped, fresh([row(64)]))
    write_results(Path("results"), [row(8, *gone), row(8, *gone, k=64)])

    outcome = cli("emit", OP.name, space, "--out=out")

    assert outcome.status == 0 and "the kernels of 2 of 2 rows of h100-sxm/qkv_a_gemm are gone" in outcome.stderr
    assert {path.name for path in Path("out/mla_kernels/kernels/sm_90/qkv_a_gemm").iterdir()} == {
        "cublas.bf16",
        "cublas.fp16",
    }


def test_bench_times_the_rows_of_both_on_the_kernels_that_serve_them(card, shipped):
    card.script_bench()
    card.write_space([1, 2], constraints={"small": "m <= 16"})
    card.script({1: {"us": 10.0}})
    card.tune(sizes=[8, 16])
    card.results.rename(shipped)
    card.script({2: {"us": 5.0}})
    card.tune(sizes=[12])

    rows = card.run("bench", "--json").json()["rows"]

    served = {row["shape"]["m"]: row["kernel"] for row in rows}
    assert served == {8: "toy.id1", 12: "toy.id2", 16: "toy.id1", TOP: "cublas"}
