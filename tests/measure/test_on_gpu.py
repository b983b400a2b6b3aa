"""What the GPU process runs and how it reads the times, on CPU tensors. The clock and the graphs are scripted."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from autotune.bench import package
from autotune.bench.peers import Peer
from autotune.measure import floor, on_gpu, timer
from autotune.measure.pinned import pinned
from autotune.ops.mla_decode import problem as decode

OP, KERNEL = "mla_decode", Path("never-opened")  # a call on the CPU runs the reference
SHAPE = {"heads": 2, "q_len": 1, "batch": 2, "kv_len": 70, "page_size": 64, "dtype": "bf16", "kv_dtype": "bf16"}


@pytest.fixture
def replays(monkeypatch):
    """Every replay that is made. The first takes 1 us a call, the second 2, and so on."""
    made = []

    def replay(function, sets, rounds, chained=False):
        function(**sets[0])
        made.append(SimpleNamespace(us=len(made) + 1.0, calls=len(sets) * rounds, chained=chained))
        return made[-1]

    for name in ("inputs", "outputs", "timing_inputs"):
        real = getattr(decode, name)
        monkeypatch.setattr(decode, name, lambda shape, _, *turn, real=real: real(shape, "cpu", *turn))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: SimpleNamespace(L2_cache_size=1))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(timer, "Replay", replay)
    monkeypatch.setattr(timer, "interleave", lambda replays, turns, *_: [[replay.us] * turns for replay in replays])
    monkeypatch.setattr(floor, "compute_floor_us", lambda flops: 1e-3)
    monkeypatch.setattr(floor, "reader", lambda folder: lambda source: None)
    monkeypatch.setattr(on_gpu, "_staged", [])
    return made


@pytest.mark.parametrize(("glance_us", "best_us", "answer"), [(9e4, 100, 3e4), (9e4, 2e4, 1), (900, 10, 1)])
def test_only_a_kernel_that_is_slow_and_far_behind_gets_no_replay(replays, monkeypatch, glance_us, best_us, answer):
    monkeypatch.setattr(timer, "glance", lambda *_: glance_us)

    assert (on_gpu.trial(OP, SHAPE, KERNEL, best_us), len(replays)) == (answer, answer == 1)


@pytest.mark.parametrize(("bytes_per_us", "calls", "chained_us"), [(3e6, 102, 4), (100, 3, None)])
def test_a_race_of_calls_that_read_much_is_short(replays, monkeypatch, bytes_per_us, calls, chained_us):
    monkeypatch.setattr(on_gpu, "BYTES_PER_US", bytes_per_us)

    race = on_gpu.race(OP, SHAPE, [KERNEL], KERNEL, KERNEL)

    assert race == ([(1, 0, chained_us)], (2, 0, None), 3)
    assert {replay.calls for replay in replays} == {calls, 27 if chained_us else calls}  # a fallback makes fewer


@pytest.mark.parametrize(("l2_bytes", "quick", "whole"), [(1, (42, False), 3), (1 << 40, (30, True), 258)])
def test_a_trial_of_a_small_call_empties_l2_and_only_a_race_makes_all_the_sets(
    replays, monkeypatch, l2_bytes, quick, whole
):
    seen, interleave = [], timer.interleave
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: SimpleNamespace(L2_cache_size=l2_bytes))
    monkeypatch.setattr(timer, "glance", lambda *_: 1.0)

    def noting(replays, turns, rest_us, empties_l2=False):
        seen.append((replays[0].calls, empties_l2))
        return interleave(replays, turns)

    monkeypatch.setattr(timer, "interleave", noting)
    on_gpu.trial(OP, SHAPE, KERNEL, 0.5)
    assert len(on_gpu.stage(OP, SHAPE).sets) == min(whole, 30)
    on_gpu.race(OP, SHAPE, [KERNEL], KERNEL, KERNEL), on_gpu.trial(OP, SHAPE, KERNEL, 0.5)

    assert len(on_gpu.stage(OP, SHAPE).sets) == whole
    assert seen == [quick, *[(max(whole, 102), False)] * 2, quick]


def test_a_slow_first_run_does_not_cost_a_small_kernel_its_trial(replays, monkeypatch):
    def slow_at_first(field, turns, *_):
        times = (vars(one).setdefault("times", iter([9.0] + [1.0] * 9)) for one in field)
        return [[next(own) for _ in range(turns)] for own in times]

    monkeypatch.setattr(timer, "glance", lambda *_: 1.0)
    monkeypatch.setattr(timer, "interleave", slow_at_first)

    assert on_gpu.trial(OP, SHAPE, KERNEL, 1.0) == 1.0


def test_a_heat_times_only_the_close_kernels_again(replays, monkeypatch, tmp_path):
    fields, interleave, function = [], timer.interleave, pinned(OP, KERNEL)
    monkeypatch.setattr(on_gpu, "pinned", lambda *_, **__: function)
    monkeypatch.setattr(timer, "interleave", lambda field, *rest: fields.append(len(field)) or interleave(field, *rest))

    assert on_gpu.heat(OP, SHAPE, [KERNEL, tmp_path]) == [1, 2] and fields == [2, 1]


@pytest.mark.parametrize(("first_us", "second_us"), [(0.5, None), (5, 0.7)])
def test_only_the_kernels_that_may_win_a_play_off_are_timed_chained(replays, monkeypatch, first_us, second_us):
    chained = iter([first_us, second_us])
    monkeypatch.setattr(
        timer,
        "interleave",
        lambda made, turns, *_: [[next(chained) if one.chained else one.us] * turns for one in made],
    )
    race = on_gpu.race(OP, SHAPE, [KERNEL, KERNEL], KERNEL, KERNEL)
    assert race.kernels == [(1, 0, first_us), (2, 0, second_us)]


def test_the_gpu_rests_for_longer_than_the_products_of_a_trial_or_a_race_take(replays, monkeypatch):
    rests, interleave = [], timer.interleave
    monkeypatch.setattr(timer, "interleave", lambda *arguments: rests.append(arguments[2]) or interleave(*arguments))
    monkeypatch.setattr(timer, "glance", lambda *_: 1.0)

    on_gpu.trial(OP, SHAPE, KERNEL, 1.0), on_gpu.race(OP, SHAPE, [KERNEL], KERNEL, KERNEL)

    assert len(rests) == 4 and min(rests) > floor.compute_floor_us(0)


def test_each_peer_gets_its_own_time_whatever_became_of_the_others(replays, monkeypatch):
    function = pinned(OP, KERNEL)
    adapters = {
        "declines": lambda **_: None,
        "right": lambda **tensors: lambda: function(**tensors)[0],
        "raises": lambda **_: 1 / 0,
        "rough": lambda **tensors: lambda: 1.05 * function(**tensors)[0],
    }
    monkeypatch.setattr(package, "import_package", lambda _: SimpleNamespace(mla_decode=function))
    monkeypatch.setattr(package, "peers_for", lambda _: [Peer(name, "", a, "torch") for name, a in adapters.items()])
    monkeypatch.setattr(package, "BURSTS", 1)

    result = package.benchmark(OP, SHAPE, KERNEL, KERNEL, KERNEL, list(adapters))

    _, right, _, rough = result.peers
    assert [peer.time_us for peer in result.peers] == [None, 1, None, 3]
    assert [peer.chained_us for peer in result.peers] == [None, 2, None, 4]
    assert [replay.chained for replay in replays[:4]] == [False, True, False, True]
    assert (right.error, rough.error) == (right.our_error, pytest.approx(0.05, 0.1))
    assert result.race == ([(5, 0, 6)], (7, 0, None), 8)
