"""How much a shape that was not tuned loses to its own tuned best. Needs the GPU that the tables were tuned on.

    python benchmarks/between_rows.py RESULTS_DIR n=2112,k=7168 [SEED]
    python benchmarks/between_rows.py RESULTS_DIR kv_dtype=bf16 [SEED]

The key picks the GEMM or decode. Draws 20 shapes with no row, with sizes log-uniform where generated kernels serve.
Each is tuned in a scratch folder, and its winner is then timed beside the kernel that the table gives it.
"""

import math
import random
import statistics
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from autotune.cli.options import parse_shape, read_sizes
from autotune.cli.output import print_columns, say
from autotune.cli.tune import TRIALS
from autotune.codegen.builder import Builder
from autotune.measure.reports import Race
from autotune.measure.worker import Worker
from autotune.ops import operation
from autotune.runtime.signature import Shape, describe
from autotune.search.claims import Team
from autotune.search.playoff import Judge
from autotune.search.tuner import Budget, Tally, Tuner
from autotune.spaces.space import load_space
from autotune.tables.catalog import Listing
from autotune.tables.store import Results

COUNT = 20
MOST_TOKENS = 1024
HEADS, Q_LENS, MOST_KEYS = (8, 10, 16, 20, 32, 48, 64, 96, 128), (1, 1, 1, 2, 3, 4, 8), 1 << 19


def draw_sizes(op: str, draw: random.Random) -> Shape:
    def spread(least: int, most: int) -> int:
        return round(math.exp(draw.uniform(math.log(least), math.log(most))))

    if op == "qkv_a_gemm":
        return {"m": spread(1, MOST_TOKENS)}
    sizes = {"heads": draw.choice(HEADS), "q_len": draw.choice(Q_LENS), "batch": spread(1, 256)}
    return {**sizes, "kv_len": spread(256, min(65536, MOST_KEYS // sizes["batch"]))}


def main(folder: str, key_text: str, seed: str = "0") -> None:
    op = operation("qkv_a_gemm" if "n" in read_sizes(key_text) else "mla_decode")
    space, key = load_space(replace(op, edge_step=None)), op.key(parse_shape(op, key_text, needs_axes=False))
    with Builder() as builder, Worker(builder) as worker, tempfile.TemporaryDirectory() as scratch:
        gpu = worker.host.gpu
        table = Results(Path(folder)).table(op, gpu)
        listing, team, lines = Listing(space, {"table": table}), Team(say), []
        tuned, draw, shapes = {op.order(row.shape) for row in table.rows}, random.Random(int(seed)), list[Shape]()
        while len(shapes) < COUNT:
            if op.order(shape := {**draw_sizes(op.name, draw), **key}) not in tuned:
                tuned.add(op.order(shape))
                shapes.append(shape)
        judge = Judge(space, builder, worker, say)
        tuner = Tuner(judge, team, Results(Path(scratch)), Budget(TRIALS), shapes, table.rows)
        team.finish(tuner.tasks(Tally()))
        losses = []
        for row in tuner.rows():
            served = listing.orders[listing.choose(row.shape, gpu).kernel].candidate
            pair = served, space.candidate(row.variant, row.config)
            race = worker.race(
                op.name, row.shape, [builder.build(space, c, key, gpu.arch).result().folder for c in pair]
            )
            assert isinstance(race, Race), race
            served_us, own_us = (timing.time_us for timing in race.kernels)
            losses.append(100 * (served_us / own_us - 1))
            lines.append([describe(row.shape), served_us, own_us, losses[-1], race.baseline.time_us])
    print_columns(["shape", "served us", "own best us", "loss %", op.baseline], lines)
    print(f"{gpu.name}: median loss {statistics.median(losses):.1f}%, worst {max(losses):.1f}%")


if __name__ == "__main__":
    main(*sys.argv[1:])
