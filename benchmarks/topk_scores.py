"""Top-k against SGLang's on each kind of score by itself, where `tilefit bench` takes the kinds in turn.

python benchmarks/topk_scores.py [RESULTS_DIR]
"""

import functools
import statistics
import sys

import torch
from torch.nn.functional import pad

import autotune
from autotune.bench.peers import peers_for
from autotune.cli.output import print_columns
from autotune.measure import timer
from autotune.ops.topk_indices.problem import KINDS
from autotune.runtime.formats import TOP_K
from autotune.runtime.launcher import describe_gpu

TIMED_KINDS = "normal", "the indexer's", "crowded", "few values"
FULL = [(1, 32768), (1, 131072), (64, 32768), (4096, 8192)]  # rows, and their length
WIDE, WIDTH = [(1, 8192), (1, 32768), (8, 32768), (64, 16384), (256, 8192)], 163840  # as in a captured graph
COLD_SCORES = 1 << 26


def main(folder: str | None = None) -> None:
    [peer] = peers_for("topk_indices")
    if reason := peer.missing():
        sys.exit(f"This needs {peer.name}: {reason}.")
    kernels = autotune.load(folder)

    def times(kind: str, rows: int, length: int, width: int) -> list[float]:
        ends = torch.full((rows,), length, dtype=torch.int32, device="cuda")
        draws = range(min(COLD_SCORES // (rows * length), timer.MAX_SETS))
        scores = (pad(KINDS[kind](torch.randn(rows, length, device="cuda")), (0, width - length)) for _ in draws)
        sets = [{"logits": logits, "ends": ends.clone(), "k": TOP_K} for logits in scores]
        sides = [[functools.partial(kernels.topk_indices, **s) for s in sets], [peer.prepare(**s) for s in sets]]
        replays = [timer.Replay(lambda call: call(), [{"call": call} for call in calls], 1) for calls in sides]
        return [statistics.median(times) for times in timer.interleave(replays, 9, empties_l2=True)]

    for shapes, width in (FULL, 0), (WIDE, WIDTH):
        lines = []
        for kind in TIMED_KINDS:
            pairs = [times(kind, rows, length, width or length) for rows, length in shapes]
            gain = statistics.geometric_mean(theirs / ours for ours, theirs in pairs)
            lines.append([kind, *(f"{ours:.1f} / {theirs:.1f}" for ours, theirs in pairs), gain])
        print_columns([f"{width} wide" if width else "full", *(f"{n} x {size}" for n, size in shapes), "gain"], lines)
    print(f"{describe_gpu(0).name}: microseconds, tilefit / {peer.name}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
