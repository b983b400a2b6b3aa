"""DeepSeek-V3's layer at 16 heads on a mixed batch, and in prefill under tight bounds and under none.

python benchmarks/mixed_batches.py [RESULTS_DIR]

32 decodes beside a chunk of 512 should take at most 240 us in a graph. Prefill with no bound should take at most 1.5
times as long as with tight ones, in a graph and eagerly. The status is 1 if a target is missed.
"""

import functools
import itertools
import statistics
import sys
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

import autotune
from autotune.cli.output import print_columns
from autotune.measure import layer_problem, timer
from autotune.measure.gate import relative_error
from autotune.ops.problem import Tensors
from autotune.runtime.formats import PAGE_SIZE
from autotune.runtime.launcher import describe_gpu
from autotune.workloads.layer import LayerCall, with_heads
from autotune.workloads.models import deploy

POSITIONS = 163840  # that the table addresses
LAYERS, ROUNDS = 6, 4  # each has its own weights and cache, and so they push each other out of L2
MIXED_US, LOOSE_RATIO = 240, 1.5


class Cell(NamedTuple):
    name: str
    fp8_weights: bool
    new: list[int]
    lengths: list[int]

    def bounds(self) -> Iterator[tuple[str, Tensors]]:
        """The others are compared with the first."""
        yield "tight", dict(max_seq_len=max(self.lengths), max_total_len=sum(self.lengths))
        if min(self.new) == 1:
            prefills = sum(length for length, new in zip(self.lengths, self.new, strict=True) if new > 1)
            yield "told", dict(max_seq_len=max(self.lengths), decode_seqlen_q=1, max_prefill_total=prefills)
        yield "none", {}


DECODES = [2048 + 4096 * (13 * i % 32) // 31 for i in range(32)]  # 4096 on average, in no order
MIXED = Cell("32 decodes, 512 over 4096", True, [*[1] * 32, 512], [*DECODES, 4096])
CELLS = [
    MIXED,
    Cell("32 decodes, a prompt of 200", True, [*[1] * 32, 200], [*DECODES, 200]),
    Cell("32 decodes, 40 over 8192", True, [*[1] * 32, 40], [*DECODES, 8192]),
    Cell("8 prompts of 512", False, [512] * 8, [512] * 8),
    Cell("a prompt of 1024", False, [1024], [1024]),
    Cell("2048 over 32768", False, [2048], [32768]),
]


def staged(kernels: Any, cell: Cell, device: str = "cuda") -> Iterator[Tensors]:
    deployment = with_heads(deploy("deepseek-v3", weights="fp8" if cell.fp8_weights else "bf16"), 16)
    call = LayerCall("deepseek-v3", deployment, len(cell.new), max(cell.new), max(cell.lengths))
    weights = layer_problem.checkpoint(deployment, device)
    for _ in range(LAYERS):
        given = layer_problem.inputs(call, device, cell.lengths)
        table, offsets = given["block_table"], [0, *itertools.accumulate(cell.new)]
        yield dict(
            layer=kernels.MLALayer.from_state_dict(layer_problem.config(deployment), weights),
            hidden=given["hidden"][: offsets[-1]].clone(), kv_cache=given["kv_cache"], seq_lens=given["seq_lens"],
            block_table=torch.nn.functional.pad(table, (0, POSITIONS // PAGE_SIZE - table.shape[1])),
            cu_seqlens=table.new_tensor(offsets), max_seqlen_q=call.q_len,
        )  # fmt: skip


def run(layer: Any, **arguments: Any) -> Any:
    return layer(**arguments)


def eager_us(sets: list[Tensors], bounds: Tensors) -> float:
    """That of the host or the GPU, whichever is the slower."""
    samples = []
    for _ in range(9):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for one in sets * ROUNDS:
            run(**one, **bounds)
        torch.cuda.synchronize()
        samples.append(1e6 * (time.perf_counter() - start) / (ROUNDS * len(sets)))
    return statistics.median(samples)


def measured(kernels: Any, cell: Cell) -> Iterator[list[Any]]:
    sets, (names, bounds) = [*staged(kernels, cell)], zip(*cell.bounds(), strict=True)
    wanted = run(**sets[0], **bounds[0], form="expanded").float()
    replays = [timer.Replay(functools.partial(run, **one), sets, ROUNDS, chained=True) for one in bounds]
    graphs = [statistics.median(samples) for samples in timer.interleave(replays, 9, rest_us=MIXED_US)]
    eagers = [eager_us(sets, one) for one in bounds]
    for name, own, graph, eager in zip(names, bounds, graphs, eagers, strict=True):
        target, is_met = "", True
        if cell is MIXED and name != "none":
            target, is_met = f"{MIXED_US} us", graph <= MIXED_US
        elif min(cell.new) > 1 and name == "none":
            target, is_met = f"{LOOSE_RATIO} x tight", max(graph / graphs[0], eager / eagers[0]) <= LOOSE_RATIO
        difference = f"{relative_error(run(**sets[0], **own), wanted):.1e}"
        yield [cell.name, name, graph, eager, difference, target, target and ("met" if is_met else "missed")]


def main(folder: str | None = None) -> None:
    kernels = autotune.load(folder)
    lines = [line for cell in CELLS for line in measured(kernels, cell)]
    print_columns(["batch", "bounds", "in a graph", "eager", "difference from expanded", "target", ""], lines)
    print(f"{describe_gpu(0).name}, in microseconds.")
    sys.exit(any(line[-1] == "missed" for line in lines))


if __name__ == "__main__":
    main(*sys.argv[1:])
