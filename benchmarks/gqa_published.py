"""sparse_gqa beside ONNX Runtime's published figures, and its decode as a share of the read bandwidth.

    python benchmarks/gqa_published.py [RESULTS_DIR]

Their figures are published, and not measured here. They are the later row in their
docs/contrib_ops/cuda/dynamic_sparse_attention.md: profiler sums of the attention and merge kernels on an H200, with a
warm L2. Ours are serial calls in a graph on the same set-up, and so include the gaps between kernels.
"""

import statistics
import sys
from pathlib import Path

import torch

import autotune
from autotune.cli.output import print_columns
from autotune.codegen.builder import Builder
from autotune.measure import floor, timer
from autotune.measure.gate import checked_error
from autotune.measure.worker import reader_recipe
from autotune.ops.problem import Function, Tensors, problem, timing_inputs
from autotune.runtime.launcher import describe_gpu
from autotune.runtime.ops.sparse_gqa import LISTED

PUBLISHED_US = {1: 9.5, 8: 13.3, 128: 63.0, 2048: 832.0, 8192: 2830.0}
QWEN = {"heads": 24, "kv_heads": 2, "head_dim": 256, "k": LISTED, "dtype": "bf16"}
PROBLEM = problem("sparse_gqa")
REPLAY_US, TURNS = 2000, 15
DECODE_BATCH, DECODE_ROUNDS = 64, 10
BANDWIDTH_BYTES = 2 << 30  # so many that a launch's own cost is lost in the time


def median_us(*replays: timer.Replay) -> list[float]:
    return [statistics.median(times) for times in timer.interleave(replays, TURNS)]


def error_of(attend: Function, tensors: Tensors) -> str:
    """The relative RMS error of `out`. A result that the gate would refuse stops the run."""
    attend(**tensors)
    errors = {name: checked_error(name, tensors[name], right) for name, right in PROBLEM.expected(tensors).items()}
    return f"{errors['out']:.1e}"


def beside_the_published(attend: Function) -> None:
    lines, gains = [], []
    for rows, published_us in PUBLISHED_US.items():
        shape = {**QWEN, "kv_dtype": "int8", "batch": 1, "q_len": rows}
        tensors = {**timing_inputs(PROBLEM, shape, "cuda", 0), **PROBLEM.outputs(shape, "cuda")}
        error = error_of(attend, tensors)
        [our_us] = median_us(timer.Replay(attend, [tensors], max(2, round(REPLAY_US / published_us))))
        gains.append(published_us / our_us)
        lines.append([rows, our_us, published_us, gains[-1], error])
    print(f"{describe_gpu(0).name}, INT8 cache, warm L2. ONNX Runtime's H200 figures are published, not measured here.")
    print_columns(["rows", "tilefit us", "published us", "gain", "relative RMS error"], lines)
    print(f"{statistics.geometric_mean(gains):.2f}x (geometric mean). Their published error is 1.6e-03 to 1.7e-03.")


def beside_the_bandwidth(attend: Function, reader: Path) -> None:
    source = torch.empty(BANDWIDTH_BYTES, dtype=torch.uint8, device="cuda").random_()
    reading, lines = timer.Replay(floor.reader(reader), [{"source": source}], 2), []
    for kv_dtype in ("int8", "bf16"):
        shape = {**QWEN, "kv_dtype": kv_dtype, "batch": DECODE_BATCH, "q_len": 1}
        sets = timer.rotation(PROBLEM, shape)
        needed = sum(tensor.nbytes for tensor in (PROBLEM.streamed(shape, sets[0]), sets[0]["q"], sets[0]["indices"]))
        error = error_of(attend, sets[0])
        our_us, read_us = median_us(timer.Replay(attend, sets, DECODE_ROUNDS), reading)
        ours, bandwidth = needed / our_us / 1e3, BANDWIDTH_BYTES / read_us / 1e3
        lines.append([kv_dtype, needed / 1e6, our_us, ours, bandwidth, f"{ours / bandwidth:.1%}", error])
    print(f"\nDecode at batch {DECODE_BATCH}, each sequence with its own cold cache.")
    print_columns(["cache", "MB to read", "us", "GB/s", "read GB/s", "share", "relative RMS error"], lines)


def main(folder: str | None = None) -> None:
    if not torch.cuda.is_available():
        sys.exit("This needs a CUDA GPU, and torch finds none.")
    attend = autotune.load(folder).sparse_gqa
    beside_the_published(attend)
    with Builder() as builder:
        beside_the_bandwidth(attend, builder.follow(reader_recipe(describe_gpu(0).arch)).result().folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
