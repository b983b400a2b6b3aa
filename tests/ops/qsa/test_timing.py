"""The inputs that Qwen's scores are timed on."""

from types import SimpleNamespace

import pytest
import torch

from autotune.measure import gate, timer
from autotune.ops import operation
from autotune.ops.qsa_scores import problem

OP = operation("qsa_scores")
L2_BYTES = 50 << 20


def shape_of(**sizes):
    return OP.checked_shape({"batch": 1, "kv_len": 131072, **sizes}, "test")


def turns(shape):
    return [problem.timing_inputs(shape, "cpu", turn) for turn in range(problem.TURNS)]


@pytest.mark.parametrize(
    ("sizes", "lengths"),
    [
        ({}, [131072] * 3),
        ({"lengths": "mixed"}, [2048, 8192, 32768]),
        ({"lengths": "200+300+1000"}, [200, 300, 1000]),
        ({"lengths": "200+300+1000", "kv_len": 604}, [200, 300, 604]),
    ],
)
def test_the_costs_are_those_of_the_mean_call_and_a_shape_with_no_lengths_is_full(sizes, lengths):
    shape, blocks = shape_of(**sizes), sum(lengths) // 4 // 3
    sets = turns(shape)

    assert [int(one["seq_lens"]) for one in sets] == lengths
    assert [problem.streamed(shape, one).nbytes for one in sets] == [64 * length for length in lengths]
    assert {(one["block_keys"].shape[1] * 4, len(one["cos"]), len(one["sin"])) for one in sets} == {
        (shape["kv_len"],) * 3
    }
    assert (OP.flops(shape), OP.traffic(shape)) == (2 * 4 * 128 * blocks, 256 * (blocks + 4) + 4 * blocks)


@pytest.mark.parametrize("sizes", [{}, {"head_dim": 256, "q_len": 5}, {"head_dim": 7, "kv_len": 3001, "dtype": "fp16"}])
def test_the_function_takes_the_timed_inputs_and_no_two_reads_share_a_byte(kernels, sizes):
    shape = shape_of(batch=3, lengths="301+900+2500", **sizes)
    for inputs in turns(shape):
        outputs, lengths = problem.outputs(shape, "cpu"), inputs["seq_lens"].tolist()
        kernels.qsa_scores(**inputs, **outputs)
        for name, answer in problem.expected(inputs).items():
            gate.checked_error(name, answer.meant(outputs[name]), answer)
        assert outputs["lengths"].view(3, -1)[:, -1].tolist() == lengths

        read = [keys[: length // 4] for keys, length in zip(inputs["block_keys"], lengths, strict=True)]
        read += [inputs[name][: max(lengths)] for name in ("cos", "sin")]
        for number, part in enumerate(read):
            part.fill_(number)
        assert all((part == number).all() for number, part in enumerate(read))


@pytest.mark.parametrize(("q_len", "batch"), [(1, 1), (1, 64), (1, 256), (8, 16), (8, 64), (1024, 1)])
def test_a_rotation_overflows_l2_with_what_it_really_moves_and_takes_a_few_gigabytes(monkeypatch, q_len, batch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda *_: SimpleNamespace(L2_cache_size=L2_BYTES))
    without_memory = SimpleNamespace(
        TURNS=problem.TURNS,
        touched_bytes=problem.touched_bytes,
        timing_inputs=lambda shape, _, turn: problem.timing_inputs(shape, "meta", turn),
        outputs=lambda shape, _: problem.outputs(shape, "meta"),
    )
    shape = shape_of(q_len=q_len, batch=batch, lengths="mixed")

    sets = timer.rotation(without_memory, shape)

    assert len(sets) * OP.traffic(shape) > 1.5 * L2_BYTES
    assert sum(one[name].untyped_storage().nbytes() for one in sets for name in ("block_keys", "out")) < 4e9
