"""Replays searches against a recorded sweep, with no GPU, and counts the seeds that come within 2% of its best.

    python benchmarks/replay_search.py benchmarks/sweeps/h100-sxm.jsonl [SAMPLER...]

A warm search starts from the five fastest of the nearest smaller M with the same weight, as `tilefit tune` starts from
that shape's finalists. Proposals run as far ahead of results as they do in tuning.
"""

import json
import random
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path

from autotune.cli.output import print_columns
from autotune.ops import operation
from autotune.runtime.selection import Gpu
from autotune.runtime.signature import Shape, describe
from autotune.search.sampler import TURNS, Sampler
from autotune.search.trials import FINALISTS, IN_FLIGHT
from autotune.spaces.space import Candidate, load_space

Times = dict[Candidate, float]

SEEDS, WARM_TRIALS, COLD_TRIALS, CLOSE = 10, 64, 128, 1.02
SAMPLERS = {"tilefit": TURNS, "tpe": ("tpe",), "surrogate": ("surrogate",), "random": ()}
SPACE = load_space(operation("qkv_a_gemm"))


def read_sweep(path: Path) -> Iterator[tuple[Shape, Gpu, Times]]:
    for line in map(json.loads, path.read_text().splitlines()):
        times = {
            Candidate(variant, tuple(zip(line["knobs"][variant], values, strict=True))): time
            for variant, values, time in line["trials"]
            if time
        }
        yield line["shape"], Gpu(**line["gpu"]), times


def comes_close(sampler: Sampler, times: Times, trials: int) -> bool:
    goal, running = CLOSE * min(times.values()), deque[Candidate]()
    for done in range(trials):
        while len(running) < min(IN_FLIGHT, trials - done) and (proposal := sampler.propose()):
            running.append(proposal)
        candidate = running.popleft()
        if times[candidate] <= goal:
            return True
        sampler.learn(candidate, times[candidate])
    return False


def successes(name: str, shape: Shape, gpu: Gpu, times: Times, warm: Sequence[Candidate]) -> int:
    trials, count = min(WARM_TRIALS if warm else COLD_TRIALS, len(times)), 0
    traits = {candidate: SPACE.traits(candidate, shape, gpu) for candidate in times}
    for seed in range(SEEDS):
        starts = warm if SAMPLERS[name] else [*warm, *random.Random(seed).sample(list(times), len(times))]
        count += comes_close(Sampler(traits, seed, starts, SAMPLERS[name]), times, trials)
    return count


def main(path: str, *chosen: str) -> None:
    op, names, lines = SPACE.op, chosen or list(SAMPLERS), []
    leaders: dict[str, list[Candidate]] = {}
    for shape, gpu, times in sorted(read_sweep(Path(path)), key=lambda sweep: op.order(sweep[0])):
        warm = leaders.get(describe(op.key(shape)))
        leaders[describe(op.key(shape))] = sorted(times, key=times.__getitem__)[:FINALISTS]
        close = sum(time <= CLOSE * min(times.values()) for time in times.values())
        counts = (
            f"{successes(name, shape, gpu, times, warm) if warm else '-'} / {successes(name, shape, gpu, times, [])}"
            for name in names
        )
        lines.append([describe(shape), len(times), close, *counts])
    print(f"Seeds of {SEEDS} that came within 2%: warm in {WARM_TRIALS} trials / cold in {COLD_TRIALS}")
    print_columns(["shape", "candidates", "within 2%", *names], lines)


if __name__ == "__main__":
    main(*sys.argv[1:])
