"""How much this card loses when it runs the kernels that another card's tables choose.

    python benchmarks/other_card.py RESULTS_DIR h100-sxm

At each of this card's searched rows, its own kernel is timed beside the one that the other table gives that shape.
Where they are the same kernel, the loss is 0 and nothing is timed. Edge rows are left out: they mark near ties.
The layer is timed chained, at the decode rows that both tables have. A step that a row leaves open is this card's.
"""

import itertools
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path

from autotune.cli.options import tuned_operations
from autotune.cli.output import print_columns, say
from autotune.codegen.builder import Builder
from autotune.measure.layer_judge import LayerJudge
from autotune.measure.reports import Failure
from autotune.measure.worker import Worker
from autotune.ops import Use
from autotune.ops.layer_step import OPERATION
from autotune.ops.layer_step.steps import SWITCH
from autotune.runtime.signature import describe
from autotune.spaces.space import load_space
from autotune.tables.catalog import Listing
from autotune.tables.format import Result, Table
from autotune.tables.row_kernels import load_spaces, row_kernels
from autotune.tables.store import Results


def ratio(theirs: Listing, row: Result, builder: Builder, worker: Worker) -> float | None:
    """The other table's time over this row's, or None for the same kernel."""
    space, gpu = theirs.space, worker.host.gpu
    pair = theirs.orders[theirs.choose(row.shape, gpu).kernel].candidate, space.candidate(row.variant, row.config)
    if pair[0] == pair[1]:
        return None
    race = worker.race(
        space.op.name, row.shape, [builder.build(space, one, row.shape, gpu.arch).result().folder for one in pair]
    )
    if isinstance(race, Failure):
        sys.exit(f"{space.op.name} at {describe(row.shape)} failed: {race.reason}")
    other_us, own_us = (timing.time_us for timing in race.kernels)
    say(f"{space.op.name} {describe(row.shape)}: {other_us:.2f} us for {own_us:.2f}")
    return other_us / own_us


def layer_ratios(theirs: Table, rows: list[Result], judge: LayerJudge) -> Iterator[float | None]:
    for row, other in itertools.product(rows, theirs.rows):
        if row.variant == SWITCH or other.shape != row.shape:
            continue
        pair = [row_kernels(OPERATION, one, judge.spaces, judge.gpu) for one in (other, row)]
        if pair[0] == pair[1]:
            yield None
        elif isinstance(answer := judge.race(row.shape, pair, in_company=True), Failure):
            sys.exit(f"the layer at {describe(row.shape)} failed: {answer.reason}")
        else:
            other_us, own_us = (timing.time_us for timing in answer.race.kernels)
            say(f"the layer {describe(row.shape)}: {other_us:.2f} us for {own_us:.2f}")
            yield other_us / own_us


def summary(name: str, ratios: list[float | None]) -> list[object]:
    every = [one or 1 for one in ratios]
    losses = (100 * (one - 1) for one in (statistics.geometric_mean(every), max(every)))
    return [name, len(ratios), ratios.count(None), *losses]


def main(folder: str, other: str) -> None:
    results, found = Results(Path(folder)), dict[str, list[float | None]]()
    with Builder() as builder, Worker(builder) as worker:
        gpu = worker.host.gpu
        for op in tuned_operations(None):
            rows, tables = [row for row in results.table(op, gpu).rows if not row.edge], results.tables(op)
            if not rows or other not in tables:
                continue
            if op.use is Use.LAYER:
                judge = LayerJudge(load_spaces([op]), results, builder, worker)
                found[op.name] = list(layer_ratios(tables[other], rows, judge))
            else:
                theirs = Listing(load_space(op), {other: tables[other]})
                found[op.name] = [ratio(theirs, row, builder, worker) for row in rows]
    if not (found := {name: ratios for name, ratios in found.items() if ratios}):
        sys.exit(f"{folder} has no operation with rows for both {gpu.name} and {other}. Tune this card first.")
    found["all"] = [one for ratios in found.values() for one in ratios]
    print(f"{gpu.name}, on the choices of {other}")
    columns = ["operation", "rows", "the same kernel", "loss %, geometric mean", "worst"]
    print_columns(columns, [summary(*item) for item in found.items()])


if __name__ == "__main__":
    main(*sys.argv[1:])
