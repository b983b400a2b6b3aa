"""What a loose bound and pages of one token cost: seeded random calls, each timed on the same lengths in three ways.

    python benchmarks/loose_calls.py [OP ...] --seed 1

A *tight* call has its longest length as its bound, and pages of 64. A *loose* one has the model's longest context, as
in a captured graph. A *scattered* one is the loose call on shuffled pages of one token. The worst come first.

The status is 1 if a call misses one of the targets below.
"""

import argparse
import itertools
import statistics
import sys
from collections.abc import Iterator, Sequence
from random import Random

import torch
from random_calls import BOUND, COUNT, TPS, served_shapes

import autotune
from autotune.cli.output import print_columns
from autotune.measure import on_gpu, timer
from autotune.ops import Operation, operation
from autotune.ops.mla_decode.lengths import timed_lengths
from autotune.ops.paged_indexer_logits import as_decode
from autotune.ops.problem import Function, Tensors, problem
from autotune.ops.qsa_scores.lengths import request_lengths
from autotune.ops.topk_indices.lengths import timed_ends
from autotune.ops.typical_lengths import LENGTHS
from autotune.runtime.formats import PAGE_SIZE
from autotune.runtime.launcher import describe_gpu
from autotune.runtime.signature import Shape, describe
from autotune.workloads.calls import MOST_BATCH, MOST_DRAFTED, drawn_call, is_worth_timing
from autotune.workloads.models import presets

LOOSE_RATIO, LOOSE_US, SCATTERED_RATIO = 1.1, 1.0, 1.25  # a loose call may meet either of its two
MOST_BYTES, TIMES = 4 << 30, 5  # of one way's sets
LONGEST = {
    "mla_decode": lambda call: max(timed_lengths(call, 0)),
    "paged_indexer_logits": lambda call: max(timed_lengths(as_decode(call), 0)),
    "topk_indices": lambda call: max(timed_ends(call, 0)),
    "qsa_scores": lambda call: max(request_lengths(call, 0)),
}


def loose_calls(op: Operation, seed: int) -> Iterator[Shape]:
    """Decode steps, since a server knows the lengths of a prefill."""
    draw, likes = Random(f"{op.name} {seed}"), [*served_shapes(op, sorted(presets()), TPS)]
    while True:
        call = drawn_call(op, draw.choice(likes), draw, BOUND)
        is_decode = call.get("q_len", 1) <= MOST_DRAFTED and call.get("tokens", 1) <= MOST_BATCH * MOST_DRAFTED
        pages = {"page_size": PAGE_SIZE} if "page_size" in call else {}
        loose = {**call, **pages, "kv_len": BOUND, LENGTHS: str(call["kv_len"])}
        if is_decode and call["kv_len"] < BOUND and is_worth_timing(op, {**loose, "kv_len": call["kv_len"]}):
            yield loose


def one_set(op: Operation, call: Shape) -> Tensors:
    case = problem(op.name)
    return {**case.timing_inputs(call, "cuda", 0), **case.outputs(call, "cuda")}


def times(op: Operation, function: Function, loose: Shape) -> list[float]:
    """Tight, loose and, where there are pages, scattered. No set is used twice between two emptyings of L2."""
    torch.cuda.empty_cache()
    ways = [{**loose, "kv_len": LONGEST[op.name](loose)}, loose, *[{**loose, "page_size": 1}] * ("page_size" in loose)]
    size = sum(getattr(value, "nbytes", 0) for value in one_set(op, loose).values())
    count = max(2, min(on_gpu.QUICK_SETS, MOST_BYTES // size))
    sets = [[one_set(op, way) for _ in range(count)] for way in ways]
    replays = [timer.Replay(problem(op.name).as_served(function), one, 1) for one in sets]
    return [*map(statistics.median, timer.interleave(replays, TIMES, empties_l2=True))]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ops", nargs="*", metavar="OP", help=f"by default {', '.join(LONGEST)}")
    parser.add_argument("--count", type=int, default=COUNT, help="calls of each operation")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--results", help="your tables, which lie over the shipped ones")
    options = parser.parse_args(arguments)
    package, lines, verdicts = autotune.load(options.results), [], []
    for op in map(operation, options.ops or LONGEST):
        calls = [*itertools.islice(loose_calls(op, options.seed), options.count)]
        rows = [times(op, getattr(package, op.name), call) for call in calls]
        looser, scattered = [row[1] / row[0] for row in rows], [row[2] / row[1] for row in rows if row[2:]]
        lines += [[op.name, describe(call), *row, ""][:5] for call, row in zip(calls, rows, strict=True)]
        missed = sum(loose > max(LOOSE_RATIO * tight, tight + LOOSE_US) for tight, loose, *_ in rows)
        verdicts.append([op.name, "loose / tight", statistics.median(looser), max(looser), missed])
        if scattered:
            missed = sum(ratio > SCATTERED_RATIO for ratio in scattered)
            verdicts.append([op.name, "scattered / loose", statistics.median(scattered), max(scattered), missed])
    lines.sort(key=lambda line: -max(line[3] / line[2], (line[4] or 0) / line[3]))
    print_columns(["op", "call", "tight us", "loose", "scattered"], lines)
    print_columns(["op", "ratio", "median", "worst", f"missed, of {options.count}"], verdicts)
    print(f"{describe_gpu(0).name}, seed {options.seed}.")
    return int(any(verdict[-1] for verdict in verdicts))


if __name__ == "__main__":
    sys.exit(main())
