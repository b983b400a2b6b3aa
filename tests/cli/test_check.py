import pytest

from autotune.paths import SEARCH_SPACES, TEMPLATES
from autotune.spaces.space import load_space
from tests.samples import (
    H100,
    HEADER,
    LAUNCH,
    OP,
    TEMPLATE,
    assert_refused,
    contents,
    fresh,
    row,
    shape,
    write_results,
    write_space,
)


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return fresh([row(8, "tiny", {"tile": 8}), row(64)], write_space(tmp_path_factory.mktemp("tuned")))


@pytest.fixture
def check(cli, tmp_path):
    def run(rows, *flags, **changes):
        results, space = write_results(tmp_path / "results", rows), write_space(tmp_path / "space", **changes)
        before = contents(results)
        outcome = cli("check", "--static", "--results", results, "--space", space, *flags)
        assert contents(results) == before
        return outcome

    return run


def verdict(outcome):
    return outcome.status, [entry["status"] for entry in outcome.json()["rows"]]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"template": f"// A remark.\n\n{TEMPLATE}", "header": f"// Another.\n{HEADER}inline __device__ void f() {{}}"},
        {"knobs": {"tile": [8, 32]}, "heuristics": {"wide": "tile > 8"}},
    ],
    ids=["same", "comments", "search"],
)
def test_rows_stay_fresh_while_the_same_code_runs(check, rows, changes):
    assert verdict(check(rows, "--json", **changes)) == (0, ["ok", "ok"])


@pytest.mark.parametrize(
    "changes",
    [
        {"template": TEMPLATE.replace("kValue *", "kValue +")},
        {"header": HEADER.replace("3", "4")},
        {"launches": [LAUNCH | {"threads": 64}]},
        {"template": TEMPLATE.replace("kValue", '{{ "kValue" if dtype == "bf16" else 1 }}')},
    ],
    ids=["template", "include", "launch", "inherited"],
)
def test_changed_code_makes_its_rows_stale(check, rows, changes):
    assert verdict(check(rows, "--json", **changes)) == (1, ["stale", "ok"])
    assert verdict(check(rows, "--json", "--allow-stale", **changes)) == (0, ["stale", "ok"])


def test_a_comment_in_a_triton_template_changes_no_fingerprint(cli, tmp_path):
    space = load_space(OP)
    candidate = next(c for c in space.feasible(shape(8), H100) if c.variant == "portable")
    results = write_results(tmp_path / "results", fresh([row(8, "portable", candidate.config)]))
    name = space.variants["portable"].entry.template
    (tmp_path / name).parent.mkdir()
    (tmp_path / name).write_text("# A remark.\n" + (TEMPLATES / name).read_text())
    (tmp_path / "space.yaml").write_bytes((SEARCH_SPACES / f"{OP.name}.yaml").read_bytes())
    outcome = cli("check", "--static", "--json", "--results", results, "--space", tmp_path / "space.yaml")
    assert verdict(outcome) == (0, ["ok"])


OTHER_COMPILER = {"compiler": "nvrtc 12.0", "fingerprint": "0"}


@pytest.mark.parametrize("flags", [[], ["--allow-stale"]])
def test_a_check_that_compared_no_generated_row_does_not_pass(check, rows, tmp_path, flags):
    summary = tmp_path / "summary.md"
    outcome = check([rows[0] | OTHER_COMPILER, rows[1]], "--markdown", summary, *flags)
    assert outcome.status == 2 and "measured under nvrtc 12.0" in outcome.stderr
    for text in (outcome.stdout, summary.read_text()):
        assert "Inconclusive: 1 unverified, 1 ok" in text and "Passed" not in text


@pytest.mark.parametrize(
    ("changes", "flags", "status"),
    [
        ({}, [], 2),
        ({}, ["--allow-stale"], 0),
        ({"fingerprint": "0"}, [], 1),
        ({"fingerprint": "0"}, ["--allow-stale"], 0),
    ],
)
def test_some_unverified_rows_pass_only_where_stale_ones_would(check, rows, changes, flags, status):
    outcome = check([rows[0] | OTHER_COMPILER, rows[0] | {"shape": shape(16)} | changes], "--json", *flags)
    assert (outcome.status, outcome.json()["passed"]) == (status, status == 0)


@pytest.mark.parametrize(
    ("changes", "detail"),
    [
        ({"header": ""}, '"kValue" is undefined'),
        ({"constraints": {"few_tokens": "m < 8"}}, "breaks its constraint few_tokens"),
        ({"knobs": {"tile": [8], "depth": [1]}}, "the knobs of tiny are ['tile', 'depth']"),
    ],
)
def test_a_row_that_cannot_be_served_fails_even_where_stale_ones_may_pass(check, rows, changes, detail):
    outcome = check(rows, "--allow-stale", **changes)
    assert outcome.status == 1
    assert detail in outcome.stdout and "1 broken" in outcome.stdout


DIVISIONS = [{"constraints": {"whole_tiles": "n % tile == 0"}}, {"derived": {"tiles": "64 // tile"}}]


@pytest.mark.parametrize("changes", DIVISIONS, ids=["constraint", "derived"])
def test_a_row_with_an_impossible_knob_is_broken_and_the_others_are_checked(check, rows, changes):
    outcome = check([rows[0] | {"config": {"tile": 0}}, rows[1]], "--json", **changes)
    assert verdict(outcome) == (1, ["broken", "ok"])


@pytest.mark.parametrize("changes", DIVISIONS, ids=["constraint", "derived"])
def test_an_impossible_knob_that_the_space_lists_is_the_spaces_fault(check, rows, changes):
    outcome = check([rows[0] | {"config": {"tile": 0}}], knobs={"tile": [0, 8]}, **changes)
    assert outcome.status == 2 and "variants.tiny" in outcome.stderr and "by zero" in outcome.stderr


def test_checking_no_row_is_not_a_pass(check, rows):
    assert_refused(check([]), "no row to check")
    assert_refused(check(rows, "--model", "glm-5"), "no row to check")


def test_an_update_needs_a_gpu(check, rows):
    assert_refused(check(rows, "--update"), "Drop --static")


def test_what_was_not_checked_is_named(check, rows, tmp_path):
    (stray := tmp_path / "results/h100-sxm/qkv_a_gemm copy.json").parent.mkdir(parents=True)
    stray.write_text("{}")

    outcome = check(rows, "qkv_a_gemm", "mla_decode")

    assert (outcome.status, outcome.stderr.count("warning: ")) == (0, 2)
    assert "has no row of mla_decode" in outcome.stderr
    assert f"{stray} is no operation's table" in outcome.stderr
