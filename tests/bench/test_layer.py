"""What `bench` and `tune` do with the layer in the GPU process. One test needs the GPU."""

from pathlib import Path

import pytest
import torch

from autotune.bench import layer
from autotune.measure import layer_on_gpu, layer_problem, timer
from autotune.measure.gate import Wrong
from autotune.ops.layer_step.steps import RUNS
from autotune.runtime.layer import OPERATIONS
from autotune.runtime.selection import Catalog
from tests.bench.layers import small, staged
from tests.fake_gpu.rig import GPU
from tests.packages import untuned_package

pytestmark = pytest.mark.usefixtures("seeded")


@pytest.fixture(scope="module")
def kernels(builder):
    return untuned_package(builder, OPERATIONS)


def check(kernels, call, spoil=lambda tensors: {}):
    module, _, _, judge = staged(kernels, call)
    return judge(lambda **tensors: module(**tensors | spoil(tensors)))


@pytest.mark.parametrize(
    ("call", "most"),
    [
        (small(sizes=(2, 70, 70)), 0.1),
        (small(sizes=(3, 1, 70), fp8_weights=False, fp8_cache=True, page_size=16), 0.05),
        (small("deepseek-v2-lite"), 0.015),
        (small("glm-4.7-flash", dtype="fp16"), 0.003),
    ],
)
def test_the_layer_passes_with_room_to_spare(kernels, call, most):
    assert 0 < check(kernels, call) < most


@pytest.mark.parametrize(
    "spoil",
    [
        lambda tensors: {"block_table": tensors["block_table"].flip(0)},
        lambda tensors: {"seq_lens": tensors["seq_lens"] - 5},
        lambda tensors: {"hidden": tensors["hidden"] * torch.nan},
    ],
    ids=["pages", "positions", "nan"],
)
def test_a_wrong_layer_is_caught_even_with_fp8_weights(kernels, spoil):
    with pytest.raises(Wrong):
        check(kernels, small(), spoil)


def test_the_timed_sets_push_weights_and_inputs_out_of_l2(kernels, replays):
    answer = layer.time_layer(small(), Path(kernels.__file__).parent, Path())

    [sets] = replays
    tensors = [x for one in sets for x in (*one["layer"].buffers(), one["kv_cache"], one["hidden"])]
    assert (answer.time_us, answer.floor_us, answer.baseline_us) == (6.0, None, None)
    assert sum({x.data_ptr(): x.nbytes for x in tensors}.values()) >= timer.L2_MULTIPLE << 20


def test_a_decode_step_with_no_real_bound_is_timed_on_uneven_lengths_and_chained_too(kernels, replays):
    lengths = [[70, 3], [1, 200]]
    stage = layer_on_gpu.Stage(small(sizes=(2, 1, 4096), fp8_weights=False), kernels.MLALayer, lengths)

    assert 0 < stage.error(layer_on_gpu.as_emitted) < 0.015
    assert stage.timings([layer_on_gpu.as_emitted])[0].chained_us == 6.0
    assert [one["seq_lens"].tolist() for one in stage.sets] == lengths * (len(stage.sets) // 2)


def test_in_company_each_call_is_followed_by_another_expert_whose_time_is_taken_off(kernels, replays, monkeypatch):
    stage, events = layer_on_gpu.Stage(small(), kernels.MLALayer), []
    monkeypatch.setattr(layer_on_gpu, "EXPERT_BYTES", 16)
    monkeypatch.setattr(timer, "Replay", lambda function, sets, *_, **__: [function(**one) for one in sets[:1] * 2])
    monkeypatch.setattr(timer, "interleave", lambda *_: [[20.0, 21.0, 25.0], [60.0, 61.0, 62.0]])

    [timing] = stage.timings_in_company([lambda **_: events.append(0)], lambda source: events.append(source.data_ptr()))

    assert timing.time_us == 40
    assert [bool(event) for event in events] == [True, True, False, True, False, True]
    assert len(set(events)) == 5


def test_a_call_that_does_not_fit_has_no_time(kernels, replays, monkeypatch):
    def exhaust(*arguments):
        raise torch.OutOfMemoryError

    package = Path(kernels.__file__).parent
    assert layer.time_layer(small(sizes=(1024, 1, 131072)), package, Path()) is None
    monkeypatch.setattr(layer_problem, "inputs", exhaust)
    assert layer.time_layer(small(), package, Path()) is None


@pytest.mark.gpu
def test_on_a_gpu_more_tokens_take_longer_and_too_many_are_skipped(cli):
    sizes = "batch=4,kv_len=512", "q_len=4096", "batch=65536,kv_len=131072"

    flags = "--model=deepseek-v3", "--tp=8", "--json", "--allow-busy"  # other tests may be running
    outcome = cli("bench", "layer", *flags, *(f"--shape={size}" for size in sizes))

    assert outcome.status == 0, outcome.stderr
    report = outcome.json()
    decode, prefill = report["rows"]
    assert 5 < decode["time_us"] < prefill["time_us"]
    assert [row["shape"]["batch"] for row in report["skipped"]] == [65536]


@pytest.mark.parametrize(
    ("q_len", "baseline", "chained_us"), [(1, "absorbed", 6.0), (3, "absorbed", 6.0), (9, "expanded", None)]
)
def test_a_race_has_a_time_and_an_error_for_each_entry_but_the_baseline(
    replays, monkeypatch, q_len, baseline, chained_us
):
    monkeypatch.setattr(layer_on_gpu, "describe_gpu", lambda index: GPU)
    monkeypatch.setattr(layer_on_gpu.floor, "reader", lambda folder: lambda source: source)
    sizes = {"q_len": q_len, "batch": 2, "kv_len": 70, "n": 704, "k": 256, "heads": 2, "nope": 128, "value": 128}
    shape = sizes | dict.fromkeys(("weights", "dtype", "kv_dtype"), "bf16")

    race, errors = layer_on_gpu.race(shape, Path(), dict.fromkeys(RUNS, Catalog({}, {})), [{}, {}], baseline)

    assert [timing.chained_us for timing in race.kernels] == [chained_us] * 2
    assert (race.baseline.time_us, race.floor_us) == (6.0, 6.0)
    assert len(errors) == 2 and 0 < errors[0] < 0.015
