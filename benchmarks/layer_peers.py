"""A decode step of DeepSeek-V3's layer at 16 heads: MLALayer beside mixes of other libraries, chained and cold.

    python benchmarks/layer_peers.py [RESULTS_DIR]

A mix takes its three projections from one library and its attention from another. torch.bmm does the absorb products,
and two Triton kernels do the norms, RoPE and the cache write. Its planning, slots and angles are outside the time.
Every side is first compared with a float32 answer, and then all take turns on the same inputs.
"""

import functools
import importlib
import itertools
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

import autotune
from autotune.bench.peers import Peer, peers_for, sglang_jit
from autotune.cli.output import print_columns
from autotune.measure.layer_on_gpu import Stage, as_emitted
from autotune.measure.layer_problem import EPS, THETA
from autotune.ops.problem import Function, Tensors
from autotune.runtime.formats import MLA, PAGE_SIZE
from autotune.runtime.launcher import describe_gpu
from autotune.workloads.layer import LayerCall, with_heads
from autotune.workloads.models import deploy

HEADS, Q_RANK, NOPE, VALUE = 16, 1536, 128, 128
MODEL = replace(with_heads(deploy("deepseek-v3", 1), HEADS), fp8_weights=False)
SIZES = ((1, 8192), (8, 8192), (32, 4096))  # batch and length
ATTENTIONS = peers_for("mla_decode")[:2]  # FlashMLA and FlashAttention-3
NEEDED = [*ATTENTIONS, peers_for("qkv_a_gemm")[1], *peers_for("topk_indices")]

Product = Callable[[Tensor, Tensor, Tensor], object]  # x, weight and out


@triton.jit
def norms(qkv, scales, q_a, eps, q_rank: tl.constexpr, latent: tl.constexpr, pitch: tl.constexpr):
    """A program for each token. The query's part goes to q_a, and the latent is normed in place."""
    tl.extra.cuda.gdc_launch_dependents()
    tl.extra.cuda.gdc_wait()
    token, column = tl.program_id(0), tl.arange(0, q_rank + latent)
    is_query, row = column < q_rank, qkv + token * pitch + column
    x = tl.load(row).to(tl.float32)
    query_sum, latent_sum = tl.sum(tl.where(is_query, x * x, 0)), tl.sum(tl.where(is_query, 0, x * x))
    x *= tl.rsqrt(tl.where(is_query, query_sum / q_rank, latent_sum / latent) + eps) * tl.load(scales + column)
    tl.store(q_a + token * q_rank + column, x, mask=is_query)
    tl.store(row, x, mask=~is_query)


@triton.jit
def turn_and_cache(keys, pitch, q, joined, cache, slots, turns, nope: tl.constexpr):
    """A program for each token and head, and a last one for the token's key."""
    tl.extra.cuda.gdc_wait()
    token, head, heads, pair = tl.program_id(0), tl.program_id(1), tl.num_programs(1) - 1, 2 * tl.arange(0, 32)
    if head < heads:
        source, target = q + (token * heads + head) * (nope + 64) + nope, joined + (token * heads + head) * 576 + 512
    else:
        source, target = keys + token * pitch + 512, cache + tl.load(slots + token) * 576 + 512
        tl.store(target - 512 + tl.arange(0, 512), tl.load(source - 512 + tl.arange(0, 512)))
    cos, sin = tl.load(turns + token * 64 + pair), tl.load(turns + token * 64 + pair + 1)
    even, odd = tl.load(source + pair), tl.load(source + pair + 1)
    tl.store(target + pair, even * cos - odd * sin)
    tl.store(target + pair + 1, odd * cos + even * sin)


@functools.cache
def fused_a_kernels() -> Any:
    """sglang-kernel's build has only QKV-A's size, so SGLang's template is built for all three."""
    sizes = (MODEL.projections[name] for name in ("qkv_a", "q_b", "o"))
    functions = {f"n{n}": f"DSV3FusedAGemmKernel<{k}, {n}, true>::run" for n, k in sizes}
    return sglang_jit.build(importlib.import_module("sglang"), "gemm/dsv3_fused_a_gemm.cuh", functions)


def products(batch: int) -> dict[str, Product]:
    tinygemm = importlib.import_module("flashinfer.gemm").tinygemm_bf16
    found: dict[str, Product] = {
        "cuBLAS": lambda x, weight, out: torch.mm(x, weight.T, out=out),
        "tinygemm": functools.partial(tinygemm, use_pdl=True),
    }
    if batch <= 16:
        found["fused_a"] = lambda x, weight, out: getattr(fused_a_kernels(), f"n{len(weight)}")(x, weight.T, out)
    return found


def planned(weights: Tensors, multiply: Product, attention: Peer, tensors: Tensors) -> Callable[[], Tensor]:
    """One set's call, on a copy of the weights."""
    own = {name.removesuffix(".weight"): weight.clone() for name, weight in weights.items()}
    qkv_a = torch.cat([own["q_a_proj"], own["kv_a_proj_with_mqa"]])
    scales = torch.cat([own["q_a_layernorm"], own["kv_a_layernorm"]])
    w_uk, w_uv = (part.contiguous() for part in own["kv_b_proj"].view(HEADS, -1, MLA.latent).split([NOPE, VALUE], 1))
    hidden, cache, table, lengths = (tensors[name] for name in ("hidden", "kv_cache", "block_table", "seq_lens"))
    batch, positions = len(hidden), lengths.long()[:, None] - 1
    slots = table.gather(1, positions // PAGE_SIZE) * PAGE_SIZE + positions % PAGE_SIZE
    angles = positions * THETA ** -torch.arange(0, MLA.rope, 2, device=hidden.device).double().div(MLA.rope)
    turns = torch.stack([angles.cos(), angles.sin()], 2).float()
    shapes = [len(qkv_a)], [Q_RANK], [HEADS, NOPE + MLA.rope], [HEADS, MLA.width], [HEADS, VALUE], hidden.shape[1:]
    qkv, q_a, q, joined, values, out = (hidden.new_zeros(batch, *shape) for shape in shapes)
    step = {"kv_cache": cache, "block_table": table, "seq_lens": lengths, "softmax_scale": (NOPE + MLA.rope) ** -0.5}
    attend = attention.prepare(q=joined[:, None], **step)

    def call() -> Tensor:
        multiply(hidden, qkv_a, qkv)
        norms[batch,](qkv, scales, q_a, EPS, Q_RANK, MLA.latent, len(qkv_a), num_warps=8, launch_pdl=True)
        multiply(q_a, own["q_b_proj"], q.flatten(1))
        turn_and_cache[batch, HEADS + 1](
            qkv[:, Q_RANK:], len(qkv_a), q, joined, cache, slots, turns, NOPE, launch_pdl=True
        )
        torch.bmm(q[..., :NOPE].transpose(0, 1), w_uk, out=joined[..., : MLA.latent].transpose(0, 1))
        torch.bmm(attend().view(batch, HEADS, MLA.latent).transpose(0, 1), w_uv.mT, out=values.transpose(0, 1))
        multiply(values.flatten(1), own["o_proj"], out)
        return out

    call()  # may still plan or compile, which a capture must not see
    return call


def mix(stage: Stage, multiply: Product, attention: Peer) -> Function:
    """It is called as `as_emitted` is. A set's layer only says which set it is."""
    calls = {tensors["layer"]: planned(stage.weights, multiply, attention, tensors) for tensors in stage.sets}
    return lambda layer, **_: calls[layer]()


def main(folder: str | None = None) -> None:
    if lacking := [f"{peer.package}: {reason}" for peer in NEEDED if (reason := peer.missing())]:
        sys.exit(f"Install the peers first. {'; '.join(lacking)}.")
    kernels, lines = autotune.load(folder), []
    for batch, length in SIZES:
        stage = Stage(LayerCall("deepseek-v3", MODEL, batch, 1, length), kernels.MLALayer)
        sides = {"tilefit": as_emitted}
        for (name, multiply), attention in itertools.product(products(batch).items(), ATTENTIONS):
            sides[f"{name} and {attention.name}"] = mix(stage, multiply, attention)
        errors, timings = [stage.error(side) for side in sides.values()], stage.timings(list(sides.values()))
        for name, error, (serial, _, chained) in zip(sides, errors, timings, strict=True):
            lines.append([batch, length, name, serial, chained, chained / timings[0].chained_us, f"{error:.1e}"])
    print(describe_gpu(0).name)
    print_columns(["batch", "length", "layer", "serial", "chained", "over tilefit's", "error"], lines)


if __name__ == "__main__":
    main(*sys.argv[1:])
