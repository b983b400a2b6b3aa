"""What the timer decides without a GPU."""

from types import SimpleNamespace

import pytest
import torch

from autotune.measure import timer
from autotune.ops.problem import problem

L2_BYTES = 1 << 20


@pytest.mark.parametrize("n", [64, 512, 8192], ids=["far-inside-l2", "inside-l2", "beyond-l2"])
def test_a_rotation_is_separate_tensors_that_overflow_l2(monkeypatch, n):
    gemm = problem("qkv_a_gemm")
    on_cpu = SimpleNamespace(
        inputs=lambda shape, _: gemm.inputs(shape, "cpu"),
        outputs=lambda shape, _: gemm.outputs(shape, "cpu"),
        streamed=gemm.streamed,
    )
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda *_: SimpleNamespace(L2_cache_size=L2_BYTES))

    sets = timer.rotation(on_cpu, {"m": 4, "n": n, "k": 512, "dtype": "bf16"})

    tensors = [tensor for tensors in sets for tensor in tensors.values()]
    assert len(sets) >= 2
    assert len({tensor.data_ptr() for tensor in tensors}) == len(tensors)
    assert sum(tensor.nbytes for tensor in tensors) >= 4 * L2_BYTES


def test_a_rotation_holds_each_kind_of_set_as_often_and_counts_only_what_is_read_of_a_shared_pool(monkeypatch):
    pool = torch.empty(64 * L2_BYTES, dtype=torch.uint8)
    windows = SimpleNamespace(
        TURNS=3,
        timing_inputs=lambda shape, _, turn: {"cache": pool, "length": L2_BYTES // 2 ** (turn % 3), "scale": 0.5},
        outputs=lambda shape, _: {},
        streamed=lambda shape, inputs: inputs["cache"][: inputs["length"]],
    )
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda *_: SimpleNamespace(L2_cache_size=L2_BYTES))

    assert [L2_BYTES // tensors["length"] for tensors in timer.rotation(windows, {})] == [1, 2, 4] * 3


def test_the_spread_ignores_one_outlier():
    assert timer.spread([10, 11, 12, 13, 1000]) == 2
