"""The hard cases that only a GPU has, on every variant: large offsets and grids, chained launches, graphs, streams."""

import functools

import pytest
import torch

from autotune.measure import gate
from autotune.measure.pinned import pinned
from autotune.ops.problem import problem
from tests.kernels.test_gpu_kernels import late_copier
from tests.sparse.sample import VARIANTS
from tests.sparse.small import SHAPES, require_right

pytestmark = pytest.mark.gpu

MANY_ROWS = {
    "indexer_logits": {"heads": 1, "tokens": 140_000, "kv_len": 20},
    "topk_indices": {"tokens": 70_000, "kv_len": 20, "k": 3},
    "sparse_mla": {"heads": 1, "tokens": 70_000, "k": 3},
    "sparse_gqa": {"heads": 1, "kv_heads": 1, "batch": 1, "q_len": 70_000, "k": 3},
}
FAR_BYTES = 18 << 30  # over 2^32 elements of 32 bits


@pytest.fixture(params=VARIANTS, ids="-".join)
def calls(request, gpu_kernels):
    """For each kernel: its function, its inputs and outputs, and a check of those outputs."""
    op, case, found = request.param[0], problem(request.param[0]), []
    for folder, form in gpu_kernels(*request.param) or pytest.skip("not for this card"):
        inputs, expected = gate.pose(case, SHAPES[op] | form, "cuda")
        check = functools.partial(require_right, expected=expected)
        found.append((pinned(op, folder), inputs, case.outputs(SHAPES[op] | form, "cuda"), check))
    return found


def tensors_of(arguments):
    return {name: value for name, value in arguments.items() if torch.is_tensor(value)}


def test_offsets_beyond_32_bits_are_reached(calls):
    far = torch.empty(FAR_BYTES, dtype=torch.uint8, device="cuda")
    for function, inputs, outputs, check in calls:
        for name, near in tensors_of(inputs | outputs).items():
            if near.dim() > 1 and len(near) > 1:
                step = (FAR_BYTES - near[0].nbytes) // (len(near) - 1) // 256 * 256 // near.itemsize
                moved = far.view(near.dtype).as_strided(near.shape, (step, *near.stride()[1:]))
                gate.bits(moved).copy_(gate.bits(near))
                arguments = inputs | outputs | {name: moved}
                for output in outputs:
                    gate.poison(arguments[output])
                function(**arguments)
                check(arguments)


def test_nothing_is_read_or_written_before_the_previous_kernel_ends(calls, builder):
    late_copy = late_copier(builder)
    for function, inputs, outputs, check in calls:
        for target in tensors_of(inputs | outputs).values():
            function(**inputs, **outputs)  # binds it, so that the launch below is prompt
            source = target.clone() if all(target is not one for one in outputs.values()) else torch.zeros_like(target)
            gate.bits(target).zero_()
            late_copy(target.data_ptr(), source.data_ptr(), source.nbytes // 2, 1_000_000)
            function(**inputs, **outputs)
            check(outputs)


def test_graphs_on_two_streams_follow_their_inputs_and_share_nothing(calls):
    for function, inputs, outputs, check in calls:
        copies = inputs | {name: torch.zeros_like(tensor) for name, tensor in tensors_of(inputs).items()}
        runs = [(torch.cuda.Stream(), torch.cuda.CUDAGraph(), {n: t.clone() for n, t in outputs.items()}) for _ in "ab"]
        for stream, graph, own in runs:
            with torch.cuda.stream(stream):
                graph.capture_begin()
                function(**copies, **own)
                graph.capture_end()
        for name, tensor in tensors_of(inputs).items():
            copies[name].copy_(tensor)
        torch.cuda.synchronize()
        for stream, graph, _ in runs * 3:
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        for *_, own in runs:
            check(own)


@pytest.mark.parametrize(("op", "name"), [variant for variant in VARIANTS if variant[0] in MANY_ROWS])
def test_more_rows_than_a_grids_third_axis_holds_are_computed_or_declined(gpu_kernels, op, name):
    taken = 0
    for folder, form in gpu_kernels(op, name) or pytest.skip("not for this card"):
        try:
            gate.verify(problem(op), pinned(op, folder), MANY_ROWS[op] | form, "cuda")
            taken += 1
        except gate.Wrong as wrong:
            assert "breaks its constraint" in str(wrong)
    assert taken
