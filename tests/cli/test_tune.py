"""What `tilefit tune` lists, prints and refuses. tests/search has the search itself."""

import json

import pytest

from tests.fake_gpu.card import TOP


def listed(cli, *arguments):
    return [entry["shape"] for entry in cli("tune", "qkv_a_gemm", "--dry-run", "--json", *arguments).json()]


def assert_refused(outcome, words):
    assert (outcome.status, outcome.stdout) == (2, "")
    assert outcome.stderr.startswith("error: ")
    assert outcome.stderr.count("error: ") == 1
    assert words in outcome.stderr


def test_a_dry_run_lists_the_same_shapes_as_text_and_json_and_touches_nothing(cli, card):
    arguments = "tune", "qkv_a_gemm", "--model", "deepseek-v3", "--tp", 8, "--dry-run", "--results", card.results
    card.clear_log()

    entries, lines = cli(*arguments, "--json").json(), cli(*arguments).stdout.splitlines()

    sizes = [entry["shape"]["m"] for entry in entries]
    assert (sizes[0], sizes[-1], sizes) == (1, TOP, sorted(set(sizes)))
    assert entries == [{"op": "qkv_a_gemm", "shape": {"m": m, "n": 2112, "k": 7168, "dtype": "bf16"}} for m in sizes]
    assert [line.split() for line in lines] == [
        ["op", "shape"],
        *(["qkv_a_gemm", f"m={m},n=2112,k=7168,dtype=bf16"] for m in sizes),
    ]
    assert (card.log("start"), card.results.exists()) == ([], False)


def test_the_top_row_is_listed_whatever_narrows_the_sizes(cli):
    assert [shape["m"] for shape in listed(cli, "--shape", "m=5,n=64,k=128")] == [5, TOP]
    assert [shape["m"] for shape in listed(cli, "--model", "deepseek-v3", "--max-batch", 10)][-2:] == [16, TOP]


def test_models_with_equal_sizes_share_their_shapes(cli):
    assert listed(cli, "--model", "deepseek-v3", "--model", "kimi-k2") == listed(cli, "--model", "deepseek-v3")


def test_quick_and_dtype_shape_the_list(cli):
    quick = listed(cli, "--model", "deepseek-v3", "--quick", "--dtype", "float16")

    assert 1 < len(quick) < len(listed(cli, "--model", "deepseek-v3"))
    assert {shape["dtype"] for shape in quick} == {"fp16"}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "nothing to tune"),
        (["--shape", "m=8,n=64,k=128", "--redo", "--missing"], "Give one of the two"),
        (["--shape", "m=8,n=64,k=128", "--redo", "--workers", 2], "Leave out --workers"),
        (["--model", "deepseek-v33"], "unknown model 'deepseek-v33'. Did you mean deepseek-v3"),
        (["--model", "deepseek-v3", "--tp", 3], "--tp 3 does not divide"),
        (["gemm", "--model", "deepseek-v3"], "unknown operation 'gemm'"),
        (["--shape", "m=8,n=64"], "lacks k"),
    ],
)
def test_bad_input_gets_one_message(cli, tmp_path, arguments, words):
    assert_refused(cli("tune", *arguments, "--results", tmp_path / "results"), words)
    assert list(tmp_path.iterdir()) == []


def test_no_gpu_gets_one_message_and_leaves_the_results_alone(cli, card, monkeypatch):
    card.tune()
    before = card.table.read_bytes()
    card.use_real_rig()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    assert_refused(cli("tune", "--model", "deepseek-v3", "--results", card.results), "needs a CUDA GPU")
    assert card.table.read_bytes() == before
    assert sorted(card.results.rglob("*")) == [card.table.parent, card.table]


def test_an_unwritable_folder_is_refused_before_the_gpu_is_opened(card, tmp_path, monkeypatch):
    (tmp_path / "file").write_text("")
    card.results = tmp_path / "file/results"
    assert_refused(card.run("tune", sizes=[TOP]), "Give --results a folder")
    assert card.log("start") == []

    monkeypatch.setenv("TILEFIT_CACHE", str(tmp_path / "file/cache"))
    assert_refused(card.run("tune", sizes=[TOP]), "Set TILEFIT_CACHE")
    assert card.log("start") == []


def test_a_malformed_table_is_refused_and_kept(card):
    card.table.parent.mkdir(parents=True)
    card.table.write_text('{"format": 1, "rows": [')

    assert_refused(card.run("tune", sizes=[TOP]), f"{card.table}:1: not valid JSON")
    assert card.table.read_text() == '{"format": 1, "rows": ['


def test_a_shape_that_no_candidate_fits_is_refused_before_any_trial(card):
    card.write_space(vendor=False, constraints={"large": "m > 16"})

    outcome = card.run("tune", sizes=[8])

    assert (outcome.status, card.tried(), card.results.exists()) == (2, [], False)
    assert "toy: large removed 3: m > 16" in outcome.stderr


def test_progress_goes_to_stderr_and_the_vendors_rows_count_apart(card):
    card.script({1: {"us": 10.0, "per_m": 0.01}, "cublas": {"us": 20.16}})

    outcome = card.tune(sizes=[8])

    assert (
        "[2/2] qkv_a_gemm m=8,n=64,k=128,dtype=bf16: 10.08 us, cuBLAS 20.16, toy.id1 (about 0 s left)" in outcome.stderr
    )
    assert outcome.stdout.splitlines()[0] == (
        "1 shapes go to generated kernels, 2.00x faster than the baseline (geometric mean), and 1 to the vendor's."
    )


def test_json_gives_the_rows_as_they_are_stored(card):
    card.script({2: {"us": 10.0}})

    report = card.tune("--json", sizes=[8]).json()

    stored = json.loads(card.table.read_text())["rows"]
    assert report["rows"] == [{"gpu": "fake-card", "op": "qkv_a_gemm", **row} for row in stored]
    assert (report["finished"], report["skipped"], len(report["seconds"])) == (True, [], 2)


def test_a_time_limit_of_zero_tries_and_writes_nothing(card):
    outcome = card.tune("--time-limit", 0)

    assert (outcome.stdout, card.tried(), card.results.exists()) == ("No row was finished.\n", [], False)
