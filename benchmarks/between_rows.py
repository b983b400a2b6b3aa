"""How much an M that was not tuned loses to its own tuned best. Needs the GPU that the tables were tuned on.

    python benchmarks/between_rows.py RESULTS_DIR n=2112,k=7168 [SEED]

Draws 20 values of M with no row, log-uniformly up to 1024, where generated kernels serve. Each is tuned in a scratch
folder, and its winner is then timed beside the kernel that the table gives it.
"""

import math
import random
import statistics
import sys
import tempfile
from pathlib import Path

from autotune.cli.options import parse_shape
from autotune.cli.output import print_columns, say
from autotune.cli.tune import TRIALS
from autotune.codegen.builder import Builder
from autotune.measure.reports import Race
from autotune.measure.worker import Worker
from autotune.ops import operation
from autotune.search.playoff import Judge
from autotune.search.tuner import Budget, Summary, Tuner
from autotune.spaces.space import load_space
from autotune.tables.catalog import Listing
from autotune.tables.store import Results

COUNT, LARGEST = 20, 1024


def untuned_sizes(tuned: set[int | str], seed: int) -> list[int]:
    draw, sizes = random.Random(seed), set[int]()
    while len(sizes) < COUNT:
        sizes |= {round(math.exp(draw.uniform(0, math.log(LARGEST))))} - tuned
    return sorted(sizes)


def main(folder: str, key_text: str, seed: str = "0") -> None:
    op = operation("qkv_a_gemm")
    space, key = load_space(op), parse_shape(op, key_text, needs_axes=False)
    with Builder() as builder, Worker(builder) as worker, tempfile.TemporaryDirectory() as scratch:
        gpu = worker.host.gpu
        table = Results(Path(folder)).table(op, gpu)
        listing, summary, lines = Listing(space, {"table": table}), Summary(), []
        tuned = {row.shape["m"] for row in table.rows if op.key(row.shape) == key}
        shapes = [{"m": m, **key} for m in untuned_sizes(tuned, int(seed))]
        tuner = Tuner(Judge(space, builder, worker, say), Results(Path(scratch)), Budget(TRIALS), table.rows)
        tuner.tune(shapes, summary)
        losses = []
        for _, row in summary.rows:
            served = listing.orders[listing.choose(row.shape, gpu).kernel].candidate
            pair = served, space.candidate(row.variant, row.config)
            race = worker.race(
                op.name, row.shape, [builder.build(space, c, key, gpu.arch).result().folder for c in pair]
            )
            assert isinstance(race, Race), race
            served_us, own_us = (timing.time_us for timing in race.kernels)
            losses.append(100 * (served_us / own_us - 1))
            lines.append([row.shape["m"], served_us, own_us, losses[-1], race.baseline.time_us])
    print_columns(["m", "served us", "own best us", "loss %", op.baseline], lines)
    print(f"{gpu.name}: median loss {statistics.median(losses):.1f}%, worst {max(losses):.1f}%")


if __name__ == "__main__":
    main(*sys.argv[1:])
