"""The hard cases that only a GPU has: each config, many requests and long contexts."""

import pytest
import torch

from autotune.measure import gate
from autotune.measure.pinned import pinned
from autotune.ops.problem import problem
from autotune.runtime.launcher import describe_gpu
from tests.ops.qsa.sample import CANDIDATES, FOR_DECODE, SPACE, small_shape
from tests.ops.qsa.state import State
from tests.tensors import ints

pytestmark = pytest.mark.gpu

MIB = 1 << 20


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("candidate", [*CANDIDATES, *FOR_DECODE], ids=str)
def test_each_config_passes_the_gate(builder, candidate, dtype):
    gpu, shape = describe_gpu(0), small_shape(candidate, dtype)
    if SPACE.broken_constraint(candidate, shape, gpu):
        pytest.skip("not for this card")
    function = pinned("qsa_scores", builder.build(SPACE, candidate, shape, gpu.arch).result().folder)
    for changes in (
        {},
        {"kv_len": 3},
        {"q_len": 1, "batch": 1, "kv_len": 131072},
        {"q_len": 150, "kv_len": 20000},
        {"q_len": 1, "batch": 70},
    ):
        gate.verify(problem("qsa_scores"), function, shape | changes, "cuda", gaps=bool(changes))


@pytest.mark.parametrize("candidate", FOR_DECODE, ids=str)
def test_the_kernel_for_decode_takes_what_the_gate_never_gives(builder, kernels, candidate):
    """With another ratio, RoPE on every channel, and rows before the first request and after the last."""
    folder = builder.build(SPACE, candidate, {"dtype": "bf16"}, describe_gpu(0).arch).result().folder
    state = State("cuda", torch.bfloat16, 3, 300, pairs=64, ratio=3, own_tables=True)
    state.feed(kernels, [899, 2, 500])
    q, offsets = torch.randn(7, 4, 128, device="cuda").bfloat16(), ints("cuda", 1, 3, 4, 5)
    given = q, state.block_keys, offsets, ints("cuda", *state.lengths)

    out, ends, lengths = pinned("qsa_scores", folder)(*given, **state.options)

    assert (lengths.tolist(), ends.tolist()) == ([0, 898, 899, 2, 500, 0, 0], [0, 299, 299, 0, 166, 0, 0])
    keys = state.block_keys[2, :166].cpu().double()
    right = (state.at(q[4], 2, 499) @ keys.T).relu().sum(0) / 128**0.5
    torch.testing.assert_close(out[4, :166].cpu().double(), right, rtol=0, atol=2e-4)


def test_the_ring_is_read_before_it_is_overwritten(kernels):
    """Thousands of requests each replace the three keys that their first block needs."""
    whole, pieces = (State("cuda", torch.float16, 2000, 10) for _ in "ab")
    whole.feed(kernels, [39] * 2000)
    for count in (3, 20, 16):
        pieces.feed(kernels, [count] * 2000)
    assert gate.same_bits(whole.block_keys, pieces.block_keys) and not whole.block_keys[:, :9].isnan().any()


@pytest.mark.parametrize(("tokens", "context", "budget"), [(8192, 131072, 2048), (70_000, 70_000, 8)])
def test_a_long_prefill_is_right_within_its_scratch(kernels, tokens, context, budget):
    state = State("cuda", torch.bfloat16, 1, context // 4)
    state.feed(kernels, [context])
    q, out = torch.randn(tokens, 4, 128, device="cuda").bfloat16(), ints("cuda", 0).repeat(tokens, budget + 3)
    packing = state.packing([tokens])
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_stats()["requested_bytes.all.current"]

    kernels.qsa_select(q, state.block_keys, *packing, **state.options, budget=budget, out=out)

    taken = torch.cuda.memory_stats()["requested_bytes.all.peak"] - held
    assert taken <= kernels.scratch_bytes("qsa_select", tokens=tokens, kv_len=context, budget=budget) <= 256 * MIB
    for row in (0, 1023, 1024, tokens // 2 + 1, tokens - 1):
        state.require_right_row(out[row].tolist(), q[row], 0, context - tokens + row, budget)
