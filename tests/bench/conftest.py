from types import SimpleNamespace

import pytest
import torch

from autotune.measure import layer_on_gpu, timer


@pytest.fixture
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def replays(monkeypatch):
    """Runs `time_layer` on the CPU, with an L2 of 1 MiB. Gives the sets of each replay, which takes 5, 6 and 10 us."""
    made = []

    def replay(function, sets, rounds, **options):
        made.append(sets)
        assert rounds > 0 and all(function(**tensors).isfinite().all() for tensors in sets)

    card = SimpleNamespace(total_memory=1 << 30, L2_cache_size=1 << 20)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: card)
    monkeypatch.setattr(layer_on_gpu.floor, "compute_floor_us", lambda flops: 1.0)
    monkeypatch.setattr(layer_on_gpu, "DEVICE", "cpu")
    monkeypatch.setattr(layer_on_gpu, "_kept", {})
    monkeypatch.setattr(timer, "Replay", replay)
    monkeypatch.setattr(
        timer, "interleave", lambda replays, times, rest_us=0: [[5.0, 6.0, 10.0][:times]] * len(replays)
    )
    return made
