"""The hard cases that only a GPU has: each config, large offsets and grids, chained launches, graphs and streams."""

import pytest
import torch

from autotune.measure import gate
from autotune.measure.pinned import pinned
from autotune.ops.problem import problem
from autotune.runtime.launcher import describe_gpu
from tests.cache.cases import ints
from tests.kernels.test_gpu_kernels import late_copier
from tests.qsa.sample import CANDIDATES, FOR_DECODE, SPACE, small_shape
from tests.qsa.state import State

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:.*is not tuned")]

MIB, FAR_BYTES = 1 << 20, 18 << 30  # over 2^32 elements of 32 bits
WRITTEN = ("block_keys", "recent_keys", "out")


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


def step(kernels, tensors):
    shared = {name: tensors[name] for name in ("block_keys", "cu_seqlens", "seq_lens", "norm_weight", "cos", "sin")}
    kernels.qsa_compress(tensors["raw_k"], recent_keys=tensors["recent_keys"], **shared)
    kernels.qsa_select(tensors["q"], **shared, budget=64, out=tensors["out"])


def copied(tensors):
    return {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}


@pytest.fixture
def before():
    state, counts = State("cuda", torch.bfloat16, 3, 300, own_tables=True), [2, 9, 5]
    state.lengths = [1001, 600, 1200]
    tensors = {
        "raw_k": state.history[0, :16],
        "q": state.history[1, :64].view(16, 4, 128),
        "block_keys": state.block_keys.normal_(),
        "recent_keys": state.ring.normal_(),
        "out": torch.zeros(16, 67, dtype=torch.int32, device="cuda"),
        **dict(zip(("cu_seqlens", "seq_lens"), state.packing(counts), strict=True)),
    }
    return copied(tensors | {name: state.options[name] for name in ("norm_weight", "cos", "sin")})


@pytest.fixture
def check(kernels, before):
    """That a step gave the bits of a plain one."""
    step(kernels, after := copied(before))
    assert not any(torch.equal(after[name], before[name]) for name in WRITTEN)

    def require_the_same(tensors):
        assert [name for name in WRITTEN if not torch.equal(tensors[name], after[name])] == []

    return require_the_same


def test_offsets_beyond_32_bits_are_reached(kernels, before, check):
    far = torch.empty(FAR_BYTES, dtype=torch.uint8, device="cuda")
    for name, near in before.items():
        for axis in range(near.dim() - 1):
            strides = list(near.stride())
            strides[axis] = (FAR_BYTES - 2 * near.nbytes) // (near.shape[axis] - 1) // 256 * 256 // near.itemsize
            tensors = copied(before) | {name: far.view(near.dtype).as_strided(near.shape, strides).copy_(near)}
            step(kernels, tensors)
            check(tensors)


def test_nothing_is_read_or_written_before_the_previous_kernel_ends(kernels, before, check, builder):
    """Pooling waits for the late kernel, and each later launch for the one before it."""
    late_copy = late_copier(builder)
    for name, source in before.items():
        tensors = copied(before) | {name: torch.zeros_like(source)}
        late_copy(tensors[name].data_ptr(), source.data_ptr(), source.nbytes // 2, 3_000_000)
        step(kernels, tensors)
        check(tensors)


def test_graphs_on_two_streams_follow_their_inputs_and_share_nothing(kernels, before, check):
    runs = [(torch.cuda.Stream(), torch.cuda.CUDAGraph(), copied(before)) for _ in "ab"]
    for stream, graph, own in runs:
        own["seq_lens"].zero_()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            graph.capture_begin()
            step(kernels, own)
            graph.capture_end()
    for stream, graph, own in runs * 3:
        with torch.cuda.stream(stream):
            for name, tensor in before.items():
                own[name].copy_(tensor)
            graph.replay()
    torch.cuda.synchronize()
    for *_, own in runs:
        check(own)


def test_torch_compile_gives_the_same_bits(kernels, before, check):
    torch.compile(lambda tensors: step(kernels, tensors), fullgraph=True, backend="aot_eager")(own := copied(before))
    check(own)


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
