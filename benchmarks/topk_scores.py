"""Top-k against SGLang's on each kind of score by itself, where `tilefit bench` takes the kinds in turn.

python benchmarks/topk_scores.py [RESULTS_DIR]
"""

import functools
import statistics
import sys

import autotune
from autotune.bench.peers import peers_for
from autotune.cli.output import print_columns
from autotune.measure import timer
from autotune.ops.topk_indices import problem
from autotune.runtime.formats import TOP_K
from autotune.runtime.launcher import describe_gpu

SHAPES = [(1, 32768), (1, 131072), (64, 32768), (4096, 8192)]
COLD_SCORES = 1 << 26


def main(folder: str | None = None) -> None:
    [peer] = peers_for("topk_indices")
    if reason := peer.missing():
        sys.exit(f"This needs {peer.name}: {reason}.")
    kernels, lines = autotune.load(folder), []
    for turn, kind in enumerate(list(problem.KINDS)[: problem.TURNS]):
        pairs = []
        for tokens, length in SHAPES:
            shape, count = {"tokens": tokens, "kv_len": length, "k": TOP_K}, COLD_SCORES // (tokens * length)
            sets = [problem.timing_inputs(shape, "cuda", turn) for _ in range(min(count, timer.MAX_SETS))]
            sides = [[functools.partial(kernels.topk_indices, **s) for s in sets], [peer.prepare(**s) for s in sets]]
            replays = [timer.Replay(lambda call: call(), [{"call": call} for call in calls], 2) for calls in sides]
            pairs.append([statistics.median(times) for times in timer.interleave(replays, 9)])
        gain = statistics.geometric_mean(theirs / ours for ours, theirs in pairs)
        lines.append([kind, *(f"{ours:.1f} / {theirs:.1f}" for ours, theirs in pairs), gain])
    print_columns(["scores", *(f"{tokens} x {length}" for tokens, length in SHAPES), "gain"], lines)
    print(f"{describe_gpu(0).name}: microseconds, tilefit / {peer.name}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
