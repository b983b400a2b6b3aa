"""Gives every feasible candidate of some shapes one trial on this GPU, and records the times for replay_search.py.

    python benchmarks/record_sweep.py OUT.jsonl m=48,n=2112,k=7168 m=64,n=2112,k=7168 ...

A line holds one shape: each variant's knobs, and a [variant, knob values, microseconds] for each candidate. The time of
a candidate that failed is null.
"""

import json
import math
import sys
from pathlib import Path

from autotune.cli.options import parse_shape
from autotune.codegen.builder import Builder
from autotune.measure.reports import Failure
from autotune.measure.worker import Worker
from autotune.ops import operation
from autotune.runtime.signature import describe
from autotune.spaces.space import load_space


def main(out: str, *texts: str) -> None:
    op = operation("qkv_a_gemm")
    space, shapes = load_space(op), [parse_shape(op, text) for text in texts]
    knobs = {variant.name: list(variant.entry.knobs) for variant in space.searched}
    with Builder() as builder, Worker(builder) as worker, Path(out).open("w") as file:
        gpu = worker.host.gpu
        builds = [{c: builder.build(space, c, shape, gpu.arch) for c in space.feasible(shape, gpu)} for shape in shapes]
        for shape, kernels in zip(shapes, builds, strict=True):
            trials = []
            for candidate, build in kernels.items():
                time = worker.trial(op.name, shape, build.result().folder, math.inf)
                if isinstance(time, Failure):
                    print(f"{candidate} failed: {time.reason}")
                values = list(candidate.config.values())
                trials.append([candidate.variant, values, None if isinstance(time, Failure) else round(time, 3)])
            line = {"gpu": gpu._asdict(), "shape": shape, "knobs": knobs, "trials": trials}
            print(json.dumps(line, separators=(",", ":")), file=file, flush=True)
            print(f"{describe(shape)}: {len(trials)} candidates", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
