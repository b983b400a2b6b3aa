"""The README's table of what ships is what `show --model` says."""

import re

import pytest

from autotune.paths import PACKAGE, SHIPPED_RESULTS
from autotune.tables.store import Results
from autotune.workloads.models import presets, read_model

TABLE = re.search(r"^\| `--model` .*?\n\n", (PACKAGE.parent / "README.md").read_text(), re.MULTILINE | re.DOTALL)[0]
HEADER, _, *ROWS = ([cell.strip() for cell in line.split("|")[1:-1]] for line in TABLE.strip().splitlines())
SLUGS = {"H100": "h100-sxm", "H200": "h200"}


def cell(keys):
    """The worst status, and the operation if only one has it."""
    for status in ("fallback", "borrowed"):
        if ops := {key["op"] for key in keys if key["status"] == status}:
            return f"{status}: `{ops.pop()}`" if len(ops) == 1 else status
    return "tuned"


def test_it_has_every_preset_and_card():
    assert {row[0].strip("`") for row in ROWS} == set(presets())
    assert {SLUGS[title.split(",")[0]] for title in HEADER[3:]} == Results(SHIPPED_RESULTS).cards()


@pytest.mark.parametrize("row", ROWS, ids=lambda row: "-".join(row[:3]).replace("`", ""))
def test_a_row_is_true(cli, tmp_path, row):
    model, tp, weights = row[0].strip("`"), *row[1:3]
    cells = {}
    for suffix, cache in (("", "bf16"), (", 8-bit cache", "fp8" if read_model(model).is_mla else "int8")):
        flags = f"--model={model}", f"--tp={tp}", f"--weights={weights}", f"--kv-dtype={cache}"
        cards = {card["gpu"]: card["keys"] for card in cli("show", *flags, "--results", tmp_path, "--json").json()}
        cells |= {name + suffix: cell(cards[slug]) for name, slug in SLUGS.items()}

    true = [*row[:3], *(cells[title] for title in HEADER[3:])]
    assert row == true, f"README.md should say: | {' | '.join(true)} |"
