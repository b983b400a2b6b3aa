"""A decode step of Qwen's sparse attention at batch 1: pooling, selection, the append and attention on an INT8 cache.

    python benchmarks/qsa_chain.py [RESULTS_DIR]

It races the same maths under torch.compile, both in a CUDA graph, serial and on a cold cache. The new token finishes a
block, which is the step with the most work. Neither side reads a length on the host.
"""

import functools
import statistics
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import autotune
from autotune.cli.output import print_columns
from autotune.measure import timer
from autotune.measure.gate import relative_error
from autotune.runtime.launcher import describe_gpu
from autotune.runtime.ops._qsa import BUDGET, EPS, HEAD_DIM, HEADS, RATIO, ROTARY_PAIRS

CONTEXTS = (32768, 131072)
QUERY_HEADS, KV_HEADS, WIDTH, SLOTS, THETA = 24, 2, 256, 8, 1e7
SOFTMAX_SCALE = WIDTH**-0.5
TAIL = 8  # places after the budget in PyTorch's list, so that its products get aligned sizes
MOST_DIFFERENCE = 0.02  # PyTorch's side rounds keys, logits and probabilities to bf16


class Step(NamedTuple):
    raw_k: Tensor
    raw_q: Tensor
    block_keys: Tensor
    recent_keys: Tensor
    k_weight: Tensor
    q_weight: Tensor
    cos: Tensor
    sin: Tensor
    cu_seqlens: Tensor
    seq_lens: Tensor
    q: Tensor
    k: Tensor
    v: Tensor
    k_cache: Tensor
    v_cache: Tensor
    k_scale: Tensor
    v_scale: Tensor


Chain = Callable[[Step], tuple[Tensor, Tensor]]  # gives the output and the selected positions


def random_step(context: int, device: str) -> Step:
    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=device)

    with torch.device(device):
        angles = torch.outer(torch.arange(context), THETA ** (-torch.arange(ROTARY_PAIRS) / ROTARY_PAIRS))
        return Step(
            normal(1, HEAD_DIM), normal(1, HEADS, HEAD_DIM), normal(1, context // RATIO, HEAD_DIM),
            normal(1, SLOTS, HEAD_DIM), 1 + 0.1 * normal(HEAD_DIM), 1 + 0.1 * normal(HEAD_DIM),
            angles.cos(), angles.sin(), torch.tensor([0, 1]).int(), torch.tensor([context]).int(),
            *(normal(1, 1, heads, WIDTH) for heads in (QUERY_HEADS, KV_HEADS, KV_HEADS)),
            *(normal(1, KV_HEADS, context, WIDTH).mul_(40).clamp_(-127, 127).to(torch.int8) for _ in "kv"),
            *(0.02 + 0.01 * torch.rand(KV_HEADS, WIDTH) for _ in "kv"),
        )  # fmt: skip


def ours(kernels: Any, s: Step) -> tuple[Tensor, Tensor]:
    packing, tables = (s.cu_seqlens, s.seq_lens), {"cos": s.cos, "sin": s.sin}
    scales = {"k_scale": s.k_scale, "v_scale": s.v_scale}
    kernels.append_kv_int8(s.k, s.v, s.k_cache, s.v_cache, s.seq_lens, **scales)
    kernels.qsa_compress(s.raw_k, s.block_keys, s.recent_keys, *packing, norm_weight=s.k_weight, **tables)
    indices = kernels.qsa_select(s.raw_q, s.block_keys, *packing, norm_weight=s.q_weight, **tables)
    out, _ = kernels.sparse_gqa(s.q, s.k_cache, s.v_cache, indices[None], softmax_scale=SOFTMAX_SCALE, **scales)
    return out, indices


def prepared(x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + EPS) * weight
    low, high, rest = x.split([ROTARY_PAIRS, ROTARY_PAIRS, HEAD_DIM - 2 * ROTARY_PAIRS], -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], -1)


def in_pytorch(s: Step) -> tuple[Tensor, Tensor]:
    """Written for Inductor: every update is in place, nothing is sorted, and only the gathered keys are widened."""
    length, within = s.seq_lens.long(), torch.arange(TAIL, device=s.q.device)
    position, finished = length - 1, length // RATIO
    for cache, new, scale in ((s.k_cache, s.k, s.k_scale), (s.v_cache, s.v, s.v_scale)):
        cache[:, :, position] = (new / scale).round().clamp(-128, 127).to(torch.int8).transpose(1, 2)

    s.recent_keys[:, position % SLOTS] = s.raw_k
    block = position // RATIO
    pooled = s.recent_keys[:, (block * RATIO + within[:RATIO]) % SLOTS].float().mean(1)
    key = prepared(pooled, s.k_weight, s.cos[block * RATIO], s.sin[block * RATIO])
    s.block_keys[:, block] = key.bfloat16()  # an unfinished block is written too, but masked below

    # A sum for each head, which fuse into one pass over the keys. A float32 matmul would first copy them all.
    keys, queries = s.block_keys[0], prepared(s.raw_q[0].float(), s.q_weight, s.cos[position], s.sin[position])
    scores = functools.reduce(torch.add, [(keys * query).sum(1).relu() for query in queries])
    seen = torch.arange(len(keys), device=keys.device) < finished
    chosen = scores.masked_fill(~seen, -torch.inf).topk(BUDGET // RATIO, sorted=False).indices
    tokens = torch.where(chosen[:, None] < finished, chosen[:, None] * RATIO + within[:RATIO], -1)
    tail = finished * RATIO + within
    indices = torch.cat([tokens.flatten(), torch.where(tail < length, tail, -1)])

    k, v = (cache[0][:, indices.clamp_min(0)].bfloat16() for cache in (s.k_cache, s.v_cache))
    q = (s.q.view(KV_HEADS, -1, WIDTH) * s.k_scale[:, None] * SOFTMAX_SCALE).bfloat16()
    weights = (q @ k.mT).float().masked_fill(indices < 0, -torch.inf).softmax(-1)
    return ((weights.bfloat16() @ v) * s.v_scale[:, None]).bfloat16().view_as(s.q), indices


def difference(chains: list[Chain], step: Step) -> float:
    """Each side gets its own copy of the state, so that neither can lean on the other's writes."""
    copies = [Step(*(tensor.clone() for tensor in step)) for _ in chains]
    (out, indices), (their_out, their_indices) = (chain(copy) for chain, copy in zip(chains, copies, strict=True))
    torch.testing.assert_close(copies[0].block_keys, copies[1].block_keys)
    if apart := set(indices[indices >= 0].tolist()) ^ set(their_indices[their_indices >= 0].tolist()):
        sys.exit(f"The selections differ in {len(apart)} tokens.")
    if not (error := relative_error(out, their_out.float())) <= MOST_DIFFERENCE:
        sys.exit(f"The outputs differ by {error:.1e}.")
    return error


def main(folder: str | None = None) -> None:
    if not torch.cuda.is_available():
        sys.exit("This needs a CUDA GPU, and torch finds none.")
    torch.manual_seed(0)
    compiled = torch.compile(in_pytorch, fullgraph=True, dynamic=False)
    chains: list[Chain] = [functools.partial(ours, autotune.load(folder)), compiled]
    lines, cold_bytes = [], timer.L2_MULTIPLE * torch.cuda.get_device_properties().L2_cache_size
    for context in CONTEXTS:
        read_bytes = context // RATIO * HEAD_DIM * 2 + 2 * BUDGET * KV_HEADS * WIDTH
        sets = [{"s": random_step(context, "cuda")} for _ in range(-(-cold_bytes // read_bytes))]
        error = difference(chains, sets[0]["s"])
        replays = [timer.Replay(chain, sets, 2) for chain in chains]
        our_us, their_us = map(statistics.median, timer.interleave(replays, 9))
        lines.append([context, our_us, their_us, their_us / our_us, f"{error:.1e}"])
    print_columns(["context", "tilefit", "torch.compile", "gain", "relative difference"], lines)
    print(f"{describe_gpu(0).name}: microseconds a step.")


if __name__ == "__main__":
    main(*sys.argv[1:])
