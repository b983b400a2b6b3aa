"""Seeded random calls of each operation, as servers send them: the package beside each call's own best and the peers.

    python benchmarks/random_calls.py [OP ...] --seed 1 --peers --workers 5 --json calls.jsonl

A call comes from any preset at tensor-parallel size 8 or 1, with either cache and any usual page size. Its sizes are
those of autotune/workloads/calls.py. Its *own best* is the winner of a search at that very call, which stores no row.
The worst calls come first. `tune` draws with the seed 0 by default, so report on another.

The status is 1 if a call fails, or if an operation misses one of the targets below, and 2 for bad input.
"""

import argparse
import functools
import itertools
import json
import math
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

from autotune.bench.session import Session
from autotune.cli.options import overlaid, tuned_operations
from autotune.cli.output import print_columns, say
from autotune.cli.shapes import Settings
from autotune.cli.tune import TRIALS
from autotune.codegen.builder import Builder
from autotune.errors import UserError
from autotune.measure import worker as workers
from autotune.measure.reports import Crowded, Race
from autotune.ops import Operation, Scope, Use, operation
from autotune.runtime.selection import Gpu
from autotune.runtime.signature import Shape, describe
from autotune.search.claims import Team
from autotune.search.playoff import Judge
from autotune.search.trials import FINALISTS
from autotune.search.tuner import Budget, Tuner
from autotune.spaces.space import load_space
from autotune.tables.catalog import Listing, package_listings
from autotune.tables.store import Results
from autotune.workloads.calls import drawn_call, is_worth_timing
from autotune.workloads.models import presets, read_model

COUNT, BOUND = 40, 163840
TPS, PAGE_SIZES = (8, 1), (64, 64, 16, 1)
ALSO_IN_FP8 = ("glm-5",)  # published both ways
MEDIAN_REGRET, WORST_REGRET, MOST_BEHIND_A_PEER = 0.02, 0.10, 0.05
LEAST_GAINS, GEMM_TOKENS = {"fp8_block_gemm": 1.1, "topk_indices": 1.3}, range(65, 8193)  # over each peer, on the mean


def served_shapes(op: Operation, models: Sequence[str], tps: Sequence[int]) -> Iterator[Shape]:
    """The top row of each key that those deployments call."""
    for name, tp, page_size, weights in itertools.product(models, tps, PAGE_SIZES, (None, "fp8")):
        model = read_model(name)
        if model.num_attention_heads % tp or (weights and name not in ALSO_IN_FP8):
            continue
        for kv_dtype in None, "fp8" if model.is_mla else "int8":
            deployment = Settings(kv_dtype=kv_dtype, page_size=page_size, weights=weights).deploy(name, tp)
            for top in (op.usual_shapes(fixed, Scope())[-1] for fixed in op.keys_for(deployment)):
                yield from (top, {**top, "x_dtype": "fp8"}) if "x_dtype" in top else [top]


def drawn_calls(op: Operation, likes: Sequence[Shape], count: int, seed: int) -> list[Shape]:
    draw = Random(f"{op.name} {seed}")
    calls = (drawn_call(op, draw.choice(likes), draw, BOUND) for _ in range(100 * count * bool(likes)))
    return [*itertools.islice((call for call in calls if is_worth_timing(op, call)), count)]


def regret(judge: Judge, tuner: Tuner, listing: Listing, call: Shape) -> dict[str, Any]:
    """The kernel that serves the call races the finalists of its search, and the vendor's."""
    space, gpu, times = judge.space, judge.worker.host.gpu, tuner.times(call)
    served = listing.orders[listing.choose(call, gpu).kernel].candidate
    field = dict.fromkeys([served, *sorted(times, key=times.__getitem__)[:FINALISTS], *space.vendors()])
    kernels = [kernel for kernel in field if not space.broken_constraint(kernel, call, gpu)]
    folders = [judge.builder.build(space, kernel, call, gpu.arch).result().folder for kernel in kernels]
    if not isinstance(race := judge.worker.race(space.op.name, call, folders), Race):
        raise RuntimeError(f"{space.op.name} at {describe(call)}: {race.reason}")
    best_us, best = min((timing.time_us, str(kernel)) for timing, kernel in zip(race.kernels, kernels, strict=True))
    return {"best": best, "best_us": best_us, "regret": race.kernels[0].time_us / best_us - 1}


class Part(NamedTuple):
    gpu: Gpu
    rows: list[dict[str, Any]]
    failures: int
    crowded: list[Shape]  # calls that need the GPU to themselves


def measure(options: argparse.Namespace, takes_turns: bool, name: str, calls: Sequence[Shape]) -> Part:
    op, crowded = operation(name), []
    with (
        Builder() as builder,
        workers.Worker(builder, takes_turns=takes_turns) as worker,
        tempfile.TemporaryDirectory() as nowhere,
    ):
        gpu, session = worker.host.gpu, Session(builder, worker, say)
        space, layers = load_space(op, options.space), overlaid(options.results).layers(op).for_chip(gpu)
        [listing] = package_listings([(space, layers)], [gpu.arch], builder)
        judge, known = Judge(space, builder, worker, say), [row for *_, one in layers.each() for row in one.rows]
        tuner = Tuner(judge, Team(say), Results(Path(nowhere)), Budget(options.trials), [], known)
        time_call, rows = session.timer_of(listing, options.peers), []
        for call in itertools.takewhile(lambda _: time.monotonic() < options.deadline, calls):
            try:
                if row := time_call(call):
                    own_best = regret(judge, tuner, listing, call) if options.trials else {}
                    rows.append({**row, **own_best, "is_tuned": listing.choose(call, gpu).found is not None})
                    with options.json.open("a") as file:
                        print(json.dumps({"gpu": gpu.name, **rows[-1]}), file=file)
            except Crowded:
                crowded.append(call)
    return Part(gpu, rows, len(session.findings.failed), crowded)


def behind(row: dict[str, Any]) -> tuple[float, float]:
    """The shares by which it is slower than its own best and than the best peer. One that was not timed gives -1."""
    return row.get("regret", -1), 1 / (row.get("peer_speedup") or float("inf")) - 1


def gains_by_peer(rows: list[dict[str, Any]]) -> dict[tuple[str, str], list[float]]:
    """Our gain at each call that a peer serves, by operation and peer. The fp8 GEMM's counts only at GEMM_TOKENS."""
    gains: dict[tuple[str, str], list[float]] = {}
    for row in rows:
        if row["op"] != "fp8_block_gemm" or row["shape"]["m"] in GEMM_TOKENS:
            for peer in (peer for peer in row.get("peers", ()) if peer["time_us"]):
                gains.setdefault((row["op"], peer["name"]), []).append(peer["time_us"] / row["time_us"])
    return gains


def report(rows: list[dict[str, Any]]) -> bool:
    """Whether every target is met."""

    def percent(share: float) -> str:
        return "" if share == -1 else f"{share:.1%}"

    lines = [
        [row["op"], describe(row["shape"]), row["time_us"], *map(percent, behind(row)), row.get("best_peer") or "",
         "" if row["is_tuned"] else "fallback"]
        for row in sorted(rows, key=lambda row: -max(behind(row)))
    ]  # fmt: skip
    print_columns(["op", "call", "us", "behind its own best", "behind a peer", "peer", ""], lines)
    verdicts = []
    for op, group in itertools.groupby(rows, lambda row: row["op"]):
        own, peers = zip(*map(behind, group), strict=True)
        figures = statistics.median(own), max(own), max(peers)
        targets = MEDIAN_REGRET, WORST_REGRET, MOST_BEHIND_A_PEER
        is_met = all(figure <= target for figure, target in zip(figures, targets, strict=True))
        verdicts.append([op, len(own), *map(percent, figures), "" if is_met else "missed"])
    print_columns(["op", "calls", "median behind its own best", "worst", "worst behind a peer", ""], verdicts)
    means = []
    for (op, peer), gains in gains_by_peer(rows).items():
        mean = statistics.geometric_mean(gains)
        means.append([op, peer, len(gains), mean, "missed" if mean < LEAST_GAINS.get(op, 0) else ""])
    if means:
        print_columns(["op", "peer", "calls", "our gain, geometric mean", ""], means)
    return not any(verdict[-1] for verdict in (*verdicts, *means))


def calls_asked(options: argparse.Namespace) -> dict[str, list[Shape]]:
    """By operation."""
    if options.count < 1:
        raise UserError(f"--count is {options.count}. Give at least 1.")
    asked = {}
    for op in (op for op in tuned_operations(options.ops) if op.use is not Use.LAYER):
        likes = [*served_shapes(op, options.model or sorted(presets()), options.tp or TPS)]
        asked[op.name] = drawn_calls(op, likes, options.count, options.seed)
    if not any(asked.values()):
        raise UserError("there is no call to time. Name an operation that those models use, other than layer_step.")
    return asked


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ops", nargs="*", metavar="OP", help="by default all")
    parser.add_argument("--model", action="append", help="by default every preset")
    parser.add_argument("--tp", action="append", type=int)
    parser.add_argument("--count", type=int, default=COUNT, help="calls of each operation")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--trials", type=int, default=TRIALS, help="of each call's own search. 0 leaves that out.")
    parser.add_argument("--peers", action="store_true")
    parser.add_argument("--results", type=Path, help="your tables, which lie over the shipped ones")
    parser.add_argument("--space", action="append", type=Path, default=[])
    parser.add_argument("--workers", type=int, default=1, help="operations at once, which take turns at timing")
    parser.add_argument("--time-limit", type=float, default=math.inf, metavar="S", help="then no more calls start")
    parser.add_argument("--json", type=Path, default=Path(os.devnull), help="gets a line after each call")
    options = parser.parse_intermixed_args(arguments)
    options.deadline = time.monotonic() + options.time_limit
    try:
        left = calls_asked(options)
        options.json.write_text("")
    except (UserError, OSError) as error:
        parser.error(str(error))
    parts: list[Part] = []
    if options.workers > 1:
        with ProcessPoolExecutor(options.workers, get_context("spawn"), max_tasks_per_child=1) as pool:
            parts += pool.map(functools.partial(measure, options, True), left, left.values())
        left = {name: part.crowded for name, part in zip(left, parts, strict=True) if part.crowded}
    parts += (measure(options, False, name, calls) for name, calls in left.items())
    is_met = report(sorted((row for part in parts for row in part.rows), key=lambda row: row["op"]))
    failures = sum(part.failures for part in parts)
    print(f"{parts[-1].gpu.name}, seed {options.seed}: {failures} calls failed.")
    return int(not is_met or bool(failures))


if __name__ == "__main__":
    sys.exit(main())
