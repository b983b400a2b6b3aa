"""Whether `tilefit check` names a row that got 10% slower, and one that gives one wrong number. For an H100.

    python benchmarks/planted_faults.py [RUNS]

It plants both in the GEMM and in prefill, in a copy of the checkout. Their neighbouring rows run the same changed
templates with no fault, so they must only be stale. With no runs it just compiles the copy.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from autotune.cli.output import print_columns

ROOT, CARD, SLOWDOWN = Path(__file__).parents[1], "h100-sxm", 0.1
STALL = """{ u64 start, now; asm volatile("mov.u64 %%0, %%globaltimer;" : "=l"(start));
  do asm volatile("mov.u64 %%0, %%globaltimer;" : "=l"(now)); while (now - start < %d); }"""


class Plant(NamedTuple):
    op: str
    template: str
    is_checked: Callable[[dict[str, Any]], bool]
    size: str  # in a shape
    variable: str  # the same in the kernel
    slow: int  # the size that stalls
    last_statement: str
    wrong: int  # the size at which one sum is spoilt
    before_output: str
    spoil: str


PLANTS = (
    Plant(
        "qkv_a_gemm", "qkv_a_gemm/ring.cu.j2", lambda shape: shape["n"] == 2112 and shape["m"] <= 32, "m", "m",
        16, "shared.sum.finish(warp, output);", 8, "shared.sum.begin();",
        "if (blockIdx.z == 5 && threadIdx.x == 0) sums[0][0].x += 4;",  # where the sums are about 85
    ),
    Plant(
        "mla_prefill", "mla_prefill/persistent.cu.j2",
        lambda shape: (shape["heads"], shape["batch"]) == (16, 1) and shape["q_len"] <= 4096, "tokens", "call.tokens",
        4096, "if (kTurns && group == 0) wait_for_turn(group);",
        1024, "else shared.queries_drained[group].arrive();",
        "if (job.head == 5 && job.slack == 0 && job.steps > 6 && threadIdx.x == 255) sums[2] += 256;",
    ),
)  # fmt: skip


def plant_in(copy: Path, plant: Plant) -> None:
    table = json.loads((ROOT / "results" / CARD / f"{plant.op}.json").read_text())
    table["rows"] = [row for row in table["rows"] if plant.is_checked(row["shape"])]
    (copy / "results" / CARD / f"{plant.op}.json").write_text(json.dumps(table))
    [time_us] = (row["time_us"] for row in table["rows"] if row["shape"][plant.size] == plant.slow)
    template = copy / "templates" / plant.template
    source = template.read_text()
    for anchor, fault in (
        (plant.last_statement, f"if ({plant.variable} == {plant.slow}) " + STALL % (1e3 * SLOWDOWN * time_us)),
        (plant.before_output, f"if ({plant.variable} == {plant.wrong}) {plant.spoil}"),
    ):
        if source.count(anchor) != 1:
            sys.exit(f"{plant.template} has changed: it does not have `{anchor}` once.")
        source = source.replace(anchor, f"{anchor}\n{fault}")
    template.write_text(source)


def check(copy: Path, *flags: str) -> list[dict[str, Any]]:
    command = [sys.executable, "-m", "autotune", "check", "--allow-stale", "--json", *flags]
    run = subprocess.run(command, cwd=copy, capture_output=True, text=True, check=False)
    if run.returncode not in (0, 1):
        sys.exit(run.stderr)
    rows: list[dict[str, Any]] = json.loads(run.stdout)["rows"]
    return rows


def main(runs: str = "10") -> None:
    plants = {plant.op: plant for plant in PLANTS}
    with tempfile.TemporaryDirectory() as name:
        copy = Path(name)
        for folder in ("autotune", "templates", "search_spaces"):
            shutil.copytree(ROOT / folder, copy / folder)
        (copy / "results" / CARD).mkdir(parents=True)
        for plant in PLANTS:
            plant_in(copy, plant)
        lines = []
        for row, *reruns in zip(check(copy, "--static"), *(check(copy) for _ in range(int(runs))), strict=True):
            plant = plants[row["op"]]
            size = row["shape"][plant.size]
            due = {plant.slow: "slower", plant.wrong: "wrong"}.get(size, "stale")
            last = reruns[-1] if reruns else row
            lines.append([plant.op, size, due, sum(rerun["status"] == due for rerun in reruns), last["detail"][:60]])
    print_columns(["op", "size", "should be", f"was, of {runs} runs", "the last run's detail"], lines)


if __name__ == "__main__":
    main(*sys.argv[1:])
