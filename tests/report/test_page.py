import json
import re

import pytest

from tests.report.browser import NEEDS_CHROMIUM, ask
from tests.samples import A100, H100, assert_refused, contents, row, shape, write_results

MARKUP = "</title><img src=x onerror=alert(1)>\"'&amp; $x^$"


@pytest.fixture
def page(tmp_path):
    return tmp_path / "site" / "report.html"


def write_run(path, gpu=H100, **changes):
    peers = [{"name": MARKUP, "time_us": 11.0}, {"name": "absent", "time_us": None}]
    race = {
        "op": "qkv_a_gemm",
        "shape": shape(8),
        "time_us": 10.0,
        "baseline_us": 12.0,
        "floor_us": 9.0,
        "peers": peers,
    }
    path.write_text(json.dumps({"gpu": gpu._asdict(), "rows": [race | changes]}))
    return path


@NEEDS_CHROMIUM
def test_the_shipped_tables_in_a_browser(cli, page):
    rows = cli("report", "--out", page, "--json").json()["rows"]
    question = """({
        cells: all(".map td[title]").length,
        colours: new Set(all("#qkv_a_gemm-1 .map td[title]").map(cell => getComputedStyle(cell).background)).size,
        plots: all(".plot svg").filter(plot => plot.getBoundingClientRect().height > 100).length,
        spill: page.documentElement.scrollWidth - page.documentElement.clientWidth,
        lost: all("a").filter(link => !page.querySelector(link.hash)).length,
        loaded: page.defaultView.performance.getEntriesByType("resource").length + all("script, [src]").length,
    })"""
    expected = {
        "cells": rows,
        "colours": 3,
        "plots": page.read_text().count("<svg"),
        "spill": 0,
        "lost": 0,
        "loaded": 0,
    }
    assert ask(page, question, (1280, 380)) == [expected] * 2
    assert rows > 500


@NEEDS_CHROMIUM
def test_a_users_text_stays_text(cli, tmp_path, page, shipped):
    card = H100._replace(name=MARKUP)
    results = write_results(tmp_path / "results", [row(8, MARKUP, {MARKUP: 1}, study="../x.trials1")], card)
    run = write_run(tmp_path / "<b>.json", card)
    assert cli("report", "--out", page, "--results", results, "--bench", run).status == 0

    texts = 'all("h2, .swatch, .knobs td, svg text").map(node => node.textContent)'
    [(made, shown, tip)] = ask(page, f'[all("img, b").length, {texts}, all(".map td")[0].title]')

    assert (made, shown.count(MARKUP)) == (0, 5)
    assert tip.splitlines()[1:] == [f"{MARKUP} {MARKUP}=1", "10.0 µs, cuBLAS 12.5, floor 9.0"]


def test_the_same_tables_give_the_same_bytes_and_flags_narrow_them(cli, tmp_path, page, shipped):
    results = write_results(tmp_path / "results", [row(8), row(8, n=576, k=2048, floor_us=0)])
    write_results(results, [row(16)], A100)
    before = contents(results)

    def written(*flags):
        return cli("report", "--out", page, "--results", results, "--json", *flags).json()["rows"], page.read_text()

    assert written() == written()
    assert [written(*flags)[0] for flags in ([], ["--gpu", "h100-sxm"], ["--model", "deepseek-v2-lite"])] == [3, 2, 1]
    assert contents(results) == before


def test_the_trials_and_the_peers_come_from_real_runs_of_the_commands(card, cli, tmp_path, page):
    card.script({1: {"us": 12.0}, 2: {"us": 10.0}, 3: {"fault": "raise"}}, peers={"DeepGEMM": 15.0})
    card.script_bench()
    card.tune()
    (tmp_path / "bench.json").write_text(card.run("bench", "qkv_a_gemm", "--peers", "--json").stdout)

    def texts():
        assert cli("report", "--out", page, "--results", card.results, "--bench", tmp_path / "bench.json").status == 0
        return " ".join(re.sub("<[^>]*>", " ", page.read_text()).split())

    assert all(phrase in texts() for phrase in ("the trials of 1 of the rows", "too few trials 2 (1)", "DeepGEMM"))
    [journal] = card.cache.glob("studies/*.journal")
    journal.unlink()
    assert "has no trials of these rows" in texts() and not journal.exists()


def test_bad_input(cli, tmp_path, page, shipped):
    results = write_results(tmp_path / "results", [row(8)])
    [table] = results.glob("*/*.json")
    (tmp_path / "empty.json").touch()
    for flags, phrase in [
        (["--out", table], "ends in .html"),
        (["--out", table / "report.html"], "Not a directory"),
        (["--model", "glm-5"], "no row to report"),
        (["--gpu", "h200"], "no tables for the GPU"),
        (["--bench", table], "holds no times from `bench`"),
        (["--bench", tmp_path / "empty.json"], "is empty"),
        (["--bench", write_run(tmp_path / "zero.json", time_us=0)], "rows[0]: its times must be positive"),
        (["--bench", write_run(tmp_path / "text.json", time_us="9")], "rows[0].time_us: expected a number"),
    ]:
        out = [] if "--out" in flags else ["--out", page]
        assert_refused(cli("report", *out, "--results", results, *flags), phrase)
    assert not page.parent.exists()
