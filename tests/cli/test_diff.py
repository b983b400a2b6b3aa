import pytest

from tests.samples import A100, assert_refused, contents, row, table_path, write_results


@pytest.fixture
def diff(cli, tmp_path):
    def run(old, new, *flags):
        folders = write_results(tmp_path / "old", old), write_results(tmp_path / "new", new)
        before = contents(tmp_path)
        outcome = cli("diff", *folders, *flags)
        assert contents(tmp_path) == before
        return outcome

    return run


def found(outcome):
    return outcome.status, [(entry["shape"]["m"], entry["status"]) for entry in outcome.json()["rows"]]


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        ([row(16), row(8, time_us=10.5)], (0, [])),
        ([row(8, time_us=9.5), row(16, time_us=9.4)], (0, [(16, "faster")])),
        ([row(8, time_us=10.51), row(16, time_us=5)], (1, [(8, "slower"), (16, "faster")])),
        ([row(8), row(12), row(16)], (0, [(12, "came")])),
        ([row(16)], (1, [(8, "went")])),
        ([row(8, dtype="fp16"), row(16)], (1, [(8, "went"), (8, "came")])),
        ([], (1, [(8, "went"), (16, "went")])),
    ],
)
def test_it_fails_where_a_row_got_slower_or_went(diff, new, expected):
    assert found(diff([row(8), row(16)], new, "--json")) == expected


def test_the_tolerance_is_a_percentage(diff):
    assert found(diff([row(8)], [row(8, time_us=12)], "--json", "--tolerance", 20)) == (0, [])
    assert found(diff([row(8)], [row(8, time_us=12)], "--json", "--tolerance", 19)) == (1, [(8, "slower")])


def test_a_line_has_both_times_and_both_kernels(diff):
    outcome = diff([row(8), row(16)], [row(8, "gone", {"tile": 4}, time_us=12, baseline_us=15), row(16)])
    _, line, tally = outcome.stdout.splitlines()
    expected = "slower h100-sxm/qkv_a_gemm m=8,n=2112,k=7168,dtype=bf16 10.00 12.00 +20.0% +20.0% cublas -> gone.tile4"
    assert (" ".join(line.split()), tally) == (expected, "Failed: 1 slower, 1 same.")


def test_cards_never_mix(diff, tmp_path):
    write_results(tmp_path / "old", [row(8, time_us=1)], A100)
    [entry] = diff([row(8)], [row(8)], "--json").json()["rows"]
    assert (entry["gpu"], entry["status"], entry["old"]["time_us"], entry["new"]) == ("a100-sxm4-80gb", "went", 1, None)


def test_bad_input(cli, diff, tmp_path):
    assert_refused(diff([], []), "holds a row")
    for tolerance in ("nan", "-1"):
        assert_refused(diff([row(8)], [row(8)], "--tolerance", tolerance), "--tolerance is", "0 or more")
    old, table = tmp_path / "old", table_path(tmp_path / "new")
    assert_refused(cli("diff", old, tmp_path / "gone"), "gone is not a folder")
    assert_refused(cli("diff", table.parent, old), "one card's folder")
    table.write_text('{"format": 1, "op"')
    assert_refused(cli("diff", old, tmp_path / "new"), "qkv_a_gemm.json:1: not valid JSON")
