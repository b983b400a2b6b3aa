"""Decode on what `tilefit bench` cannot ask for: given lengths under a given bound, and V loaded a second time.

    python benchmarks/decode_lengths.py [RESULTS_DIR]

Each line's calls are timed interleaved, serial and on a cold cache. Where FlashMLA is installed, the last table has
both libraries' errors against float64.
"""

import math
import statistics
import sys
from collections.abc import Sequence

import torch

import autotune
from autotune.bench.peers import peers_for
from autotune.cli.output import print_columns
from autotune.codegen.builder import Builder
from autotune.measure import timer
from autotune.measure.pinned import pinned
from autotune.ops import operation
from autotune.ops.mla_decode.inputs import plain_inputs
from autotune.ops.mla_decode.lengths import UNBOUNDED
from autotune.ops.problem import Function, Tensors, problem
from autotune.runtime.launcher import describe_gpu
from autotune.runtime.signature import Shape
from autotune.spaces.space import load_space

OP = operation("mla_decode")
COLD_BYTES = 210e6
SKEWED, THUNDER = [65536] + [512] * 63, [4641, 45118, 1730, 1696]


def shape_for(heads: int, lengths: Sequence[int], q_len: int = 1, bound: int = 0) -> Shape:
    sizes = {"heads": heads, "q_len": q_len, "batch": len(lengths), "kv_len": bound or max(lengths)}
    return OP.checked_shape(sizes, "the benchmark")


def sets_for(shape: Shape, lengths: Sequence[int]) -> list[Tensors]:
    count = max(2, math.ceil(COLD_BYTES / (1152 * sum(lengths))))
    return [{**plain_inputs(shape, "cuda", lengths), **problem(OP.name).outputs(shape, "cuda")} for _ in range(count)]


def race(*entries: tuple[Function, list[Tensors]]) -> list[float]:
    replays = [timer.Replay(function, sets, math.ceil(12 / len(sets))) for function, sets in entries]
    return [statistics.median(times) for times in timer.interleave(replays, 5)]


def loose_bounds(decode: Function) -> None:
    lines = []
    for heads in (16, 128):
        for lengths in ([length] * batch for batch in (1, 8, 32) for length in (1024, 4096, 8192)):
            shapes = [shape_for(heads, lengths, bound=bound) for bound in (0, UNBOUNDED)]
            tight, loose = race(*((decode, sets_for(shape, lengths)) for shape in shapes))
            lines.append([heads, len(lengths), lengths[0], tight, loose, loose / tight, loose - tight])
    print_columns(["heads", "batch", "length", "tight bound", f"bound {UNBOUNDED}", "ratio", "more us"], lines)


def uneven_batches(decode: Function) -> None:
    lines = []
    for heads, q_len, lengths in ((16, 1, SKEWED), (64, 1, SKEWED), (128, 1, SKEWED), (16, 4, THUNDER)):
        batches = lengths, [sum(lengths) // len(lengths)] * len(lengths)
        uneven, even = race(*((decode, sets_for(shape_for(heads, one, q_len), one)) for one in batches))
        lines.append([heads, q_len, len(lengths), max(lengths), uneven, even, uneven / even])
    print_columns(["heads", "q_len", "batch", "longest", "uneven", "even", "ratio"], lines)


def reuse_of_keys() -> None:
    """Only the Triton variant can load V again."""
    space, gpu, lengths, lines = load_space(OP), describe_gpu(0), [32768], []
    with Builder() as builder:
        for shape in (shape_for(heads, lengths, 2**power) for heads in (16, 20) for power in range(1, 10)):
            pair = sorted(c for c in space.feasible(shape, gpu) if c.variant == "portable")[:2]
            assert [candidate.config["reuse_k"] for candidate in pair] == [0, 1], pair
            folders = [builder.build(space, candidate, shape, gpu.arch).result().folder for candidate in pair]
            sets = sets_for(shape, lengths)
            again, reused = race(*((pinned(OP.name, folder), sets) for folder in folders))
            lines.append([shape["heads"], shape["q_len"], again, reused, again / reused])
    print_columns(["heads", "q_len", "V loaded again", "K reused", "gain"], lines)
    print(f"Reusing K gains {statistics.geometric_mean(line[-1] for line in lines):.2f}x (geometric mean).")


def exact_answer(inputs: Tensors) -> torch.Tensor:
    """For one query token, and sequences of whole pages that all fill the table."""
    keys = inputs["kv_cache"][inputs["block_table"]].flatten(1, 2).double()
    weights = torch.softmax(inputs["q"][:, 0].double() @ keys.mT * inputs["softmax_scale"], -1)
    return (weights @ keys[..., :512])[:, None]


def errors(decode: Function) -> None:
    peer = next(peer for peer in peers_for(OP.name) if peer.name == "FlashMLA")
    if reason := peer.missing():
        return print(f"FlashMLA's error is left out: {reason}")
    lines = []
    for heads in (16, 128):
        for lengths in ([1024], [8192], [32768], [4096] * 32):
            inputs = plain_inputs(shape_for(heads, lengths), "cuda", lengths)
            answer, theirs = exact_answer(inputs), peer.prepare(**inputs)
            pair = [float((out - answer).norm() / answer.norm()) for out in (decode(**inputs)[0], theirs())]
            lines.append([heads, len(lengths), lengths[0], *(f"{error:.2e}" for error in pair), pair[0] / pair[1]])
    return print_columns(["heads", "batch", "length", "our error", "FlashMLA's", "ratio"], lines)


def main(folder: str | None = None) -> None:
    decode = autotune.load(folder).mla_decode
    print(describe_gpu(0).name)
    loose_bounds(decode)
    uneven_batches(decode)
    reuse_of_keys()
    errors(decode)


if __name__ == "__main__":
    main(*sys.argv[1:])
