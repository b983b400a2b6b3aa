"""JUnit XML, Markdown, and the command that tunes again."""

import shlex
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from autotune.check.static import Finding
from autotune.check.summaries import MOST_LISTED, as_junit, as_markdown
from autotune.check.verdicts import Verdict, Verdicts
from autotune.tables.format import Card, Result, Table
from tests.samples import H100, OP, assert_refused, fresh, row, write_results

AWKWARD = "a | b\n<img src=x> `c` **d** _e_ [f](g) &amp; $h$ ~~i~~ \\ j_k"


def verdicts(*found, allow_stale=False, flags=()):
    """Each is a row, its status and its detail."""
    table = Table(1, OP.name, Card(*H100), [Result(**entry) for entry, *_ in found])
    rows = [
        Verdict("h100-sxm", OP, table, stored, Finding(stored, *rest))
        for stored, (_, *rest) in zip(table.rows, found, strict=True)
    ]
    return Verdicts(False, allow_stale, flags, rows)


def rendered(found):
    return ElementTree.fromstring(
        f"<a>{MarkdownIt().enable(['table', 'strikethrough']).render(as_markdown(found))}</a>"
    )


def test_junit_has_a_case_for_each_row_and_fails_those_that_the_command_does():
    statuses = ["ok", "unverified", "updated", "stale", "slower", "wrong", "broken"]
    strict = verdicts(*((row(m), status, "why") for m, status in enumerate(statuses, 1)))
    for found, failed, skipped in ((strict, statuses[3:], 1), (replace(strict, allow_stale=True), statuses[4:], 2)):
        root = ElementTree.fromstring(as_junit(found))
        assert [failure.get("type") for failure in root.iter("failure")] == failed
        assert root.attrib == {"name": "tilefit check", "tests": "7", "failures": str(len(failed)), "errors": "0"}
        assert [int(root[0].get(total)) for total in ("tests", "failures", "skipped")] == [7, len(failed), skipped]
        assert root[0][1].find("skipped").get("message") == "unverified: why"
    assert root[0][0].attrib == {"classname": "h100-sxm/qkv_a_gemm", "name": "m=1,n=2112,k=7168,dtype=bf16"}


def test_a_detail_stays_text():
    root = ElementTree.fromstring(as_junit(verdicts((row(8), "broken", f"{AWKWARD}]]>\x1b\0\udc80"))))
    assert root.find(".//failure").text == f"{AWKWARD}]]>" + "\N{REPLACEMENT CHARACTER}" * 3
    *_, cell = rendered(verdicts((row(8), "broken", AWKWARD))).iter("td")
    assert (cell.text, len(cell)) == (AWKWARD.replace("\n", " "), 0)


def test_a_path_stays_one_word_of_the_command():
    flag = "--results=it's; ```\n<b>$(here)"
    code = rendered(verdicts((row(8), "wrong", "why"), flags=[flag])).find("pre/code").text
    assert shlex.split(code) == ["tilefit", "tune", OP.name, "--redo", flag, "--shape=m=8,n=2112,k=7168,dtype=bf16"]


def test_a_long_summary_keeps_the_failures():
    found = verdicts(*((row(m), "unverified", "why") for m in range(1, MOST_LISTED + 6)), (row(999), "wrong", "why"))
    lines = rendered(found).find("table/tbody")
    assert (len(lines), lines[0].find("td/strong").text) == (MOST_LISTED, "wrong")
    assert "6 more rows" in as_markdown(found)


def test_an_edge_is_tuned_again_through_the_searched_row_above_it():
    edges = [(row(m, edge=True), "stale", "") for m in (12, 14)]
    found = verdicts((row(8), "ok", ""), *edges, (row(16), "ok", ""), (row(32), "unverified", ""))
    assert found.commands() == {"h100-sxm": ["tilefit tune qkv_a_gemm --redo --shape=m=16,n=2112,k=7168,dtype=bf16"]}


@pytest.mark.parametrize(
    ("changes", "status", "headline"), [({}, 0, "Passed: 1 ok"), ({"fingerprint": "0"}, 1, "1 stale")]
)
def test_the_command_writes_both_files_whether_or_not_it_passes(cli, tmp_path, changes, status, headline):
    results = write_results(tmp_path / "results", [fresh([row(8)])[0] | changes])
    junit, markdown = tmp_path / "new" / "junit.xml", tmp_path / "summary.md"

    outcome = cli("check", "--static", "--json", "--results", results, "--junit", junit, "--markdown", markdown)

    assert (outcome.status, len(outcome.json()["retune"])) == (status, status)
    assert ElementTree.parse(junit).getroot().get("failures") == str(status)
    assert headline in markdown.read_text()


def test_a_file_that_cannot_be_written_is_refused_before_the_work(cli, tmp_path):
    (tmp_path / "file").touch()
    for path, phrase in ((tmp_path, "is a folder"), (tmp_path / "file" / "junit.xml", "Not a directory")):
        outcome = cli("check", "--static", "--junit", path)
        assert_refused(outcome, phrase)
        assert "Checking" not in outcome.stderr
