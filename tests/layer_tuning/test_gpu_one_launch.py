"""The one-launch step beside other work, and on calls that only it treats in its own way."""

import functools

import pytest
import torch

from autotune.runtime.launcher import describe_gpu
from tests.layer.serving import FP16_ERROR, error
from tests.layer_tuning.test_gpu_layer import (
    MODELS,
    arranged,
    folders_for,
    package,
    random_inputs,
    random_layer,
    shape_of,
)

__all__ = ["package"]
pytestmark = pytest.mark.gpu

SHAPE = shape_of(MODELS["v3"][0], False, None, q_len=2, batch=2)
HELD_CYCLES = 5 * 10**9  # longer than any other kernel waits before it traps


@pytest.fixture(scope="module")
def steps(builder, package):
    """The same layer in one launch, and unfused."""
    if describe_gpu(0).arch != 90:
        pytest.skip("only Hopper has it")
    layer, tables = random_layer(package, SHAPE), (folders_for(builder, SHAPE, ["whole"]), {})
    return [functools.partial(arranged(package, SHAPE, folders), layer, form="absorbed") for folders in tables]


def test_steps_on_three_streams_wait_for_held_sms_and_for_each_other(steps):
    whole, _ = steps
    calls = [random_inputs(SHAPE, length) for length in (100, 3000, 8000)]
    wanted, graphs, outs = [whole(**call) for call in calls], [torch.cuda.CUDAGraph() for _ in calls], []
    for graph, call in zip(graphs, calls, strict=True):
        with torch.cuda.graph(graph):
            outs.append([whole(**call) for _ in range(20)])
    holder, *streams = (torch.cuda.Stream() for _ in range(1 + len(calls)))
    torch.cuda.synchronize()

    for cycles in (HELD_CYCLES, *[10**5] * 50):
        with torch.cuda.stream(holder):
            torch.cuda._sleep(cycles)
        for stream, graph, call, own in zip(streams, graphs, calls, outs, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
                own.append(whole(**call))
    torch.cuda.synchronize()

    assert all(torch.equal(out, one) for own, one in zip(outs, wanted, strict=True) for out in own)


def test_a_stream_with_only_some_sms_runs_the_step_in_several_launches(steps):
    (whole, unfused), call = steps, random_inputs(SHAPE, 500)
    green, wanted, first = torch.cuda.GreenContext.create(32, 0), unfused(**call), whole(**call)
    torch.cuda.synchronize()

    with torch.cuda.stream(green.Stream()):
        out = whole(**call)
    torch.cuda.synchronize()

    assert error(out, wanted) < FP16_ERROR and not torch.equal(out, first)
    assert torch.equal(whole(**call), first)


def test_a_sequence_reads_the_keys_that_another_caches_in_the_same_call(steps):
    call = random_inputs(SHAPE, 66)
    call["seq_lens"][0], call["block_table"][0, 0] = 64, call["block_table"][1, 0]
    call["kv_cache"][call["block_table"][0, 0], 62:] = torch.nan

    out, wanted = (step(**call | {"kv_cache": call["kv_cache"].clone()}) for step in steps)

    assert error(out, wanted) < FP16_ERROR


def test_hidden_may_be_the_output_and_its_padding_any_bits(steps):
    (whole, _), call = steps, random_inputs(SHAPE, 200)
    call["cu_seqlens"][-1] = 3
    wanted = whole(**call)
    call["hidden"][3].view(torch.int16).fill_(-1)

    assert torch.equal(whole(**call, out=call["hidden"]), wanted) and not wanted[3].any()


def test_a_nan_in_one_sequences_keys_stays_there(steps):
    (whole, _), call = steps, random_inputs(SHAPE, 200)
    wanted = whole(**call)
    call["kv_cache"][call["block_table"][0, 1], 5].view(torch.int16).fill_(-1)

    out = whole(**call)

    assert out[:2].isnan().all() and torch.equal(out[2:], wanted[2:])
