"""The hard cases that only a GPU has, on every variant: large offsets and grids, streams, graphs and launches."""

import pytest
import torch

from autotune.codegen.functions import function_of
from autotune.measure.pinned import Pinned, pinned
from autotune.runtime.launcher import Card
from tests.kernels.test_gpu_kernels import late_copier
from tests.mla_decode.sample import OP

FAR_BYTES = 9 << 30  # over 2^32 elements of 16 bits


def far_buffer(kernels, dtype):
    return torch.empty(FAR_BYTES // dtype.itemsize, dtype=dtype, device=kernels.device)


def test_a_batch_above_65535_is_all_computed(gpu_kernels):
    gpu_kernels.check(gpu_kernels.counting([2, 1, 0, 3] * 16500, heads=3, page_size=2, bound=4))


def test_a_long_context_is_read_to_its_end(gpu_kernels, heads):
    gpu_kernels.check(gpu_kernels.counting([131071, 3], heads=heads, q_len=2, bound=131072))


@pytest.mark.parametrize("page_size", [1, 64])
def test_pages_beyond_32_bit_offsets_are_reached(gpu_kernels, heads, page_size):
    case = gpu_kernels.counting([130, 7], heads=heads, page_size=page_size)
    near, table = case.inputs["kv_cache"], case.inputs["block_table"]
    far = far_buffer(gpu_kernels, near.dtype).unfold(0, near[0].numel(), near[0].numel()).unflatten(1, near.shape[1:])
    far[-len(near) :] = near
    moved = torch.where((table >= 0) & (table < len(near)), table + (len(far) - len(near)), table)
    gpu_kernels.check(case.changed(kv_cache=far, block_table=moved))


def test_queries_and_outputs_beyond_32_bit_offsets_are_reached(gpu_kernels, heads):
    case = gpu_kernels.counting([700, 5, 64] * 6, heads=heads)
    rows = far_buffer(gpu_kernels, case.dtype).view(18, 1, -1)
    q, out, lse = rows[..., : heads * 1090].split([heads * 576, heads * 512, heads * 2], -1)
    q = q.unflatten(-1, (heads, 576)).copy_(case.inputs["q"])
    gpu_kernels.check(case.changed(q=q, out=out.unflatten(-1, (heads, 512)), lse=lse.view(torch.float32)))


@pytest.mark.parametrize("late", ["q", "kv_cache", "block_table", "seq_lens", "kv_scale", "out", "lse"])
def test_nothing_is_read_or_written_before_the_previous_kernel_ends(gpu_kernels, builder, late):
    case, late_copy = gpu_kernels.counting([150, 3], heads=40), late_copier(builder)
    inputs = case.inputs | {"out": torch.zeros_like(case.out, dtype=case.dtype), "lse": torch.zeros_like(case.lse)}
    if "kv_scale" in inputs:
        inputs["kv_scale"] = torch.tensor(inputs["kv_scale"], device="cuda")
    elif late == "kv_scale":
        pytest.skip("a 16-bit cache has no scale")
    target, source = inputs[late], inputs[late].clone()
    for name in gpu_kernels.taking(inputs):
        function = pinned(OP.name, gpu_kernels.folders[name])  # dirtying the scratch would put a kernel between them
        function(**inputs)  # binds it, so that the launch below is prompt
        target.zero_()
        late_copy(target.data_ptr(), source.data_ptr(), source.nbytes // 2, 1_000_000)
        case.check(*function(**inputs), name)


def test_calls_on_several_streams_share_nothing(gpu_kernels, heads):
    cases = [gpu_kernels.counting([3000 + 300 * i, 70], heads=heads, bound=4096, pages=80) for i in range(3)]
    streams = [torch.cuda.Stream() for _ in cases]
    for name, function in gpu_kernels.taking(cases[0].inputs).items():
        torch.cuda.synchronize()
        results = []
        for stream in streams:
            with torch.cuda.stream(stream):
                torch.cuda._sleep(2_000_000)  # so that the calls queue up, and then run together
        for stream, case in list(zip(streams, cases, strict=True)) * 2:
            with torch.cuda.stream(stream):
                results.append((case, function(**case.inputs)))
        torch.cuda.synchronize()
        for case, result in results:
            case.check(*result, name)


def test_a_graph_follows_new_lengths_after_larger_calls_and_other_captures(gpu_kernels, heads):
    steps = [[1, 1, 1], [5000, 0, 130], [64, 2100, 1], [0, 0, 0]]
    cases = [gpu_kernels.counting(lengths, heads=heads, bound=131072, pages=100) for lengths in steps]
    inputs = {name: value.clone() if torch.is_tensor(value) else value for name, value in cases[0].inputs.items()}
    larger, graphs = gpu_kernels.counting([900] * 9, heads=heads), {}
    for name, function in gpu_kernels.taking(inputs).items():
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()
            graphs[name] = graph, function(**inputs)
            graph.capture_end()
    gpu_kernels.check(larger)
    torch.cuda.empty_cache()
    for case in cases:
        for name in ("kv_cache", "block_table", "seq_lens"):
            inputs[name].copy_(case.inputs[name])
        for name, (graph, result) in graphs.items():
            graph.replay()
            case.check(*result, name)


class TooManyThreads(Card):
    def launch(self, cubin, grid, **settings):
        return super().launch(cubin, grid, **settings | {"threads": 2048})


def test_a_launch_that_fails_raises(gpu_kernels, heads):
    inputs = gpu_kernels.counting([5], heads=heads).inputs
    for name in gpu_kernels.taking(inputs):
        with pytest.raises(RuntimeError, match="failed with CUDA_ERROR"):
            function_of(OP.name, {OP.name: Pinned(OP.name, gpu_kernels.folders[name])}, lambda _: TooManyThreads(0))(
                **inputs
            )


def test_the_public_function_never_waits_for_the_gpu(gpu_kernels):
    case = gpu_kernels.counting([300, 5], heads=40)
    if "kv_scale" in case.inputs:
        case = case.changed(kv_scale=torch.tensor(case.inputs["kv_scale"], device="cuda"))
    name = next(iter(gpu_kernels.taking(case.inputs)))
    mla_decode = pinned(OP.name, gpu_kernels.folders[name])
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = mla_decode(**case.inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    case.check(*result, name)
