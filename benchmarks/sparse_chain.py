"""The sparse decode chain in one graph: logits, top-k into cache slots, and attention on the 656-byte cache.

    python benchmarks/sparse_chain.py [RESULTS_DIR]

It races DeepGEMM, SGLang's top-k v2 and FlashMLA, serial and on a cold cache. Their planning is outside the time.
"""

import functools
import statistics
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import autotune
from autotune.bench.peers import peers_for
from autotune.cli.output import print_columns
from autotune.measure import timer
from autotune.measure.gate import relative_error
from autotune.ops.paged_indexer_logits import problem as indexer
from autotune.ops.problem import Tensors
from autotune.ops.sparse_mla import problem as attention
from autotune.runtime.formats import PAGE_SIZE, TOP_K
from autotune.runtime.launcher import describe_gpu

LENGTH, INDEX_HEADS, COLD_KEYS = 32768, 64, 1 << 21
PEERS = [peers_for(op)[0] for op in ("paged_indexer_logits", "topk_indices", "sparse_mla")]


def inputs(heads: int, batch: int) -> tuple[Tensors, Tensors]:
    """For the indexer and for attention. One block table serves both caches."""
    sizes = {"heads": INDEX_HEADS, "q_len": 1, "batch": batch, "kv_len": LENGTH, "page_size": PAGE_SIZE}
    scoring = indexer.timing_inputs(sizes, "cuda", 0)
    shape = {"heads": heads, "tokens": batch, "k": TOP_K, "dtype": "bf16", "kv_dtype": "fp8"}
    attending = attention.timing_inputs(shape, "cuda", 0)
    lacking = len(scoring["k_cache"]) - len(attending["kv"])
    return scoring, {**attending, "kv": torch.cat([attending["kv"], attending["kv"][:lacking]])}


def ours(kernels: Any, scoring: Tensors, attending: Tensors) -> Tensor:
    logits = kernels.paged_indexer_logits(**scoring)
    slots = kernels.topk_indices(logits, scoring["seq_lens"], TOP_K, block_table=scoring["block_table"])
    return kernels.sparse_mla(**{**attending, "indices": slots})[0]


def theirs(scoring: Tensors, attending: Tensors) -> Callable[[], Tensor]:
    """DeepGEMM allocates its logits, so top-k is given each call's own."""
    score = PEERS[0].prepare(**scoring)
    select = PEERS[1].prepare(logits=score(), ends=scoring["seq_lens"], k=TOP_K, block_table=scoring["block_table"])
    attend = PEERS[2].prepare(**{**attending, "indices": select()})

    def chain() -> Tensor:
        select(score())
        return attend()

    return chain


def main(folder: str | None = None) -> None:
    if lacking := [f"{peer.name}: {reason}" for peer in PEERS if (reason := peer.missing())]:
        sys.exit(f"This needs all three peers. {'; '.join(lacking)}.")
    kernels, lines = autotune.load(folder), []
    for heads, batch in ((heads, batch) for heads in (16, 128) for batch in (1, 8, 64)):
        sets = [inputs(heads, batch) for _ in range(max(2, COLD_KEYS // (batch * LENGTH)))]
        sides = [[functools.partial(ours, kernels, *one) for one in sets], [theirs(*one) for one in sets]]
        outputs = [[call() for call in calls] for calls in sides]  # a peer's first call may still plan
        replays = [timer.Replay(lambda call: call(), [{"call": call} for call in calls], 2) for calls in sides]
        our_us, their_us = map(statistics.median, timer.interleave(replays, 9))
        difference = relative_error(outputs[0][0], outputs[1][0].float())
        lines.append([heads, batch, our_us, their_us, their_us / our_us, f"{difference:.1e}"])
    print_columns(["heads", "batch", "tilefit", "peers", "gain", "relative difference"], lines)
    print(f"{describe_gpu(0).name}: {statistics.geometric_mean(line[4] for line in lines):.2f}x (geometric mean).")


if __name__ == "__main__":
    main(*sys.argv[1:])
