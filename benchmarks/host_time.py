"""What an eager call costs the host: each function beside torch.mm, and the layer beside its budget.

python benchmarks/host_time.py [RESULTS_DIR]

A function of one launch should take at most torch.mm's time, and one of two or three at most 1.4 times that. The layer
should take at most 25 us and 5 for each launch, and twice that where each call has new tokens and bounds.
"""

import functools
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

import autotune
from autotune.bench.package import host_us
from autotune.cli.output import print_columns
from autotune.measure import layer_problem
from autotune.ops import operation
from autotune.ops.problem import problem, timing_inputs
from autotune.runtime.launcher import describe_gpu
from autotune.workloads.layer import LayerCall, with_heads
from autotune.workloads.models import deploy

Call = Callable[[], object]

SHAPES = [
    *(("qkv_a_gemm", dict(m=m, n=2112, k=7168)) for m in (5, 100, 700, 3000)),
    *(("fp8_block_gemm", dict(m=m, n=2112, k=7168)) for m in (5, 300)),
    *(("mla_gen_pre", dict(heads=16, tokens=tokens)) for tokens in (5, 3000)),
    ("mla_gen_post", dict(heads=16, tokens=5)),
    *(("mla_decode", dict(heads=16, batch=batch, kv_len=3000)) for batch in (1, 50)),
    ("mla_prefill", dict(heads=16, batch=2, q_len=300)),
    ("indexer_logits", dict(heads=64, tokens=100, kv_len=3000)),
    ("paged_indexer_logits", dict(heads=64, batch=5, kv_len=3000)),
    ("topk_indices", dict(tokens=5, kv_len=30000)),
    ("sparse_mla", dict(heads=16, tokens=5)),
    ("qsa_scores", dict(batch=5, kv_len=3000)),
    ("sparse_gqa", dict(heads=24, kv_heads=2, batch=5)),
]
LAYER_SIZES = [(1, 1, 8192), (8, 3, 8192), (64, 1, 4096), (1, 512, 4096)]
MORE_TOKENS, CHANGING_CALLS = 32, 400


def launches(call: Call) -> int:
    call()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    return sum(event.device_type.name == "CUDA" for event in profile.events())


def function_calls(kernels: Any) -> Iterator[tuple[str, Call]]:
    for name, given in SHAPES:
        inputs = timing_inputs(problem(name), operation(name).checked_shape(given, name), "cuda", 0)
        yield f"{name} {'x'.join(map(str, given.values()))}", functools.partial(getattr(kernels, name), **inputs)
    rows, logs = torch.zeros(5, 576, dtype=torch.bfloat16, device="cuda"), torch.zeros(5, device="cuda")
    cache, slots = rows.new_zeros(4, 64, 576), torch.arange(5, dtype=torch.int32, device="cuda")
    yield "append_mla", functools.partial(kernels.append_mla, rows[:, :512], rows[:, 512:], cache, slots)
    yield "quantize_fp8", functools.partial(kernels.quantize_fp8, rows)
    yield "merge_states", functools.partial(kernels.merge_states, rows, logs, rows, logs)


def changing_us(layer: Any, hidden: torch.Tensor, longest: int, total: int, rest: Mapping[str, Any]) -> list[float]:
    """The time of each call, where no two have the same bounds. Rows of padding change the number of tokens."""
    more = max(MORE_TOKENS, min(len(hidden), CHANGING_CALLS))
    rows, times = torch.cat([hidden, hidden.new_zeros(more, hidden.shape[1])]), []
    for i in range(CHANGING_CALLS):
        tokens = rows[: len(hidden) + i * 7 % more]
        arguments = {**rest, "max_seq_len": longest + i, "max_total_len": total + i}
        if i % 10 == 0:
            torch.cuda.synchronize()
        start = time.perf_counter()
        layer(tokens, **arguments)
        times.append((time.perf_counter() - start) * 1e6)
    return times


def print_functions(kernels: Any) -> None:
    x, weight = (torch.zeros(size, 7168, dtype=torch.bfloat16, device="cuda") for size in (5, 2112))
    calls, multiply = dict(function_calls(kernels)), functools.partial(torch.mm, x, weight.t())
    times = {name: host_us([call, multiply]) for name, call in calls.items()}
    lines = [[name, launches(calls[name]), ours, mm, ours / mm] for name, (ours, mm) in times.items()]
    print_columns(["function", "launches", "us", "torch.mm", "ratio"], lines)


def print_layers(kernels: Any) -> None:
    lines = []
    for weights in ("bf16", "fp8"):
        own = with_heads(deploy("deepseek-v3", 1, "bf16", weights), 16)
        layer = kernels.MLALayer.from_state_dict(layer_problem.config(own), layer_problem.checkpoint(own, "cuda"))
        for batch, q_len, kv_len in LAYER_SIZES:
            inputs = dict(layer_problem.inputs(LayerCall("", own, batch, q_len, kv_len), "cuda"))
            hidden = inputs.pop("hidden")
            call = functools.partial(layer, hidden, **inputs)
            [steady], changing = host_us([call]), changing_us(layer, hidden, kv_len, batch * kv_len, inputs)
            later = statistics.mean(changing[CHANGING_CALLS // 2 :])
            lines.append([weights, f"{batch}, {q_len}, {kv_len}", steady, later, sum(changing) / 1e3, call])
    lines = [[*line, count, 25 + 5 * count] for *line, call in lines for count in [launches(call)]]
    print_columns(["weights", "batch, q_len, length", "us", "changing", "all those, ms", "launches", "budget"], lines)


def main(folder: str | None = None) -> None:
    kernels = autotune.load(folder)
    print_functions(kernels)
    print_layers(kernels)
    print(f"{describe_gpu(0).name}. `changing` is the mean of the later half of {CHANGING_CALLS} calls.")


if __name__ == "__main__":
    main(*sys.argv[1:])
