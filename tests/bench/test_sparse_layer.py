"""What `bench` does with a sparse layer in the GPU process. The last tests need the GPU."""

from pathlib import Path

import pytest
import torch

from autotune.bench import layer, sparse_baseline
from autotune.measure import layer_on_gpu, sparse_floor, timer
from autotune.measure.gate import Wrong
from autotune.measure.layer_picks import Ranking
from autotune.runtime.layer import OPERATIONS, SPARSE_OPERATIONS
from autotune.workloads.layer import LayerCall
from autotune.workloads.models import deploy
from tests.bench.layers import TOPK, small, staged
from tests.packages import untuned_package

pytestmark = pytest.mark.usefixtures("seeded")

LOOSEST = small("deepseek-v3.2", (2, 3, 400), fp8_cache=True)  # fp8 has the widest margins
CALLS = {
    "fp8": (LOOSEST, 0.1),
    "decode": (small("glm-5", (3, 1, 300), page_size=1), 0.015),
    "prefill": (small("glm-5", (2, 150, 150), fp8_cache=True, page_size=16), 0.06),
    "fp16": (small("deepseek-v3.2", (1, 40, 200), fp8_weights=False, dtype="fp16"), 0.003),
    "short": (small("deepseek-v3.2", (2, 1, TOPK - 5)), 0.1),
}


@pytest.fixture(scope="module")
def kernels(builder):
    return untuned_package(builder, (*OPERATIONS, *SPARSE_OPERATIONS))


@pytest.mark.parametrize(("call", "most"), CALLS.values(), ids=CALLS)
def test_the_layer_passes_with_room_to_spare(kernels, call, most):
    module, _, _, check = staged(kernels, call)

    assert 0 < check(module) < most


@pytest.mark.parametrize("most_elements", [sparse_baseline.MOST_ELEMENTS, 120_000], ids=["whole", "in parts"])
@pytest.mark.parametrize(("call", "most"), CALLS.values(), ids=CALLS)
def test_so_does_the_baseline(kernels, monkeypatch, call, most, most_elements):
    monkeypatch.setattr(sparse_baseline, "MOST_ELEMENTS", most_elements)
    _, weights, _, check = staged(kernels, call)

    assert 0 < check(sparse_baseline.sparse_baseline(call, weights)) < most


def test_the_baseline_reads_no_value_on_the_host_so_that_a_graph_can_capture_it(kernels):
    _, weights, tensors, _ = staged(kernels, LOOSEST)
    weights, tensors = (
        {name: x.to("meta") for name, x in one.items() if torch.is_tensor(x)} for one in (weights, tensors)
    )

    assert sparse_baseline.sparse_baseline(LOOSEST, weights)(**tensors).shape == tensors["hidden"].shape


def test_the_check_follows_uneven_lengths(kernels):
    module, _, tensors, check = staged(kernels, small("glm-5", (2, 2, 4096)), lengths=[300, 9])

    assert 0 < check(module) < 0.015
    assert (tensors["selection"] >= 0).sum(1).tolist() == [TOPK, TOPK, 8, 9]


def repeat_one(picks):
    picks[0, 1] = picks[0, 0]


def drop_one(picks):
    picks[-1, -1] = -1


def take_another_sequences(picks):
    picks[0, 0] = picks[-1, 0]


def take_another_tokens(picks):
    picks[1] = picks[0]


@pytest.mark.parametrize(
    ("spoil", "phrase"),
    [
        (repeat_one, "new token 0 of sequence 0 has 1 picks that are repeated"),
        (take_another_sequences, "new token 0 of sequence 0 has 1 picks that .* no key that it may see"),
        (drop_one, "new token 2 of sequence 1 has 31 picks, not 32"),
        (take_another_tokens, "new token 1 of sequence 0 picks .* keys that score too low"),
    ],
)
def test_wrong_picks_are_caught_though_the_output_follows_them(kernels, spoil, phrase):
    module, _, _, check = staged(kernels, LOOSEST)

    def spoiled(index_cache, **tensors):
        module(index_cache=index_cache, **tensors)
        spoil(tensors["selection"])
        return module(**tensors, reuse_selection=True)

    with pytest.raises(Wrong, match=phrase):
        check(spoiled)


@pytest.mark.parametrize("name", ["index_q_scale", "index_kw", "index_norm"])
def test_an_indexer_with_a_wrong_weight_is_caught(kernels, name):
    module, _, _, check = staged(kernels, small("deepseek-v3.2", (1, 200, 200)))
    weight = module.get_buffer(name)
    weight.copy_(weight.roll(1, 0))

    with pytest.raises(Wrong, match="score too low"):
        check(module)


def test_so_is_one_that_skips_the_hadamard_transform(kernels):
    module, _, _, check = staged(kernels, LOOSEST, hadamard=False)

    with pytest.raises(Wrong, match="score too low"):
        check(module)


def test_right_picks_do_not_excuse_attention_to_other_rows(kernels):
    module, _, _, check = staged(kernels, LOOSEST)

    def spoiled(index_cache, selection, **tensors):
        module(index_cache=index_cache, selection=selection, **tensors)
        return module(**tensors, selection=selection.roll(1, 0), reuse_selection=True)

    with pytest.raises(Wrong, match="relative error"):
        check(spoiled)


def test_an_earlier_functions_picks_do_not_count(kernels):
    module, _, _, check = staged(kernels, LOOSEST)
    check(module)

    with pytest.raises(Wrong, match="has 0 picks"):
        check(lambda selection, **tensors: module(**tensors))


RANKING = Ranking(torch.arange(10, 16), torch.tensor([9, 5.05, 5, 4.95, 1, -torch.inf]), margin=0.1)


@pytest.mark.parametrize("picks", [[10, 11, 12], [13, 10, 11], [10, 12, 13]])
def test_near_ties_may_go_either_way(picks):
    assert RANKING.slots[RANKING.checked(torch.tensor(picks), "it")].tolist() == sorted(picks)


@pytest.mark.parametrize(
    ("picks", "phrase"),
    [([11, 12, 13], "0 keys .* misses 1"), ([10, 11, 14], "1 keys .* misses 0"), ([10, 11, 15], "no key that it may")],
)
def test_one_key_beyond_the_margin_or_after_the_token_is_wrong(picks, phrase):
    with pytest.raises(Wrong, match=phrase):
        RANKING.checked(torch.tensor(picks), "it")


def test_the_floor_counts_every_key_of_the_indexer_and_only_the_picked_rows():
    call = LayerCall("", deploy("glm-5", 8), 2, 2, 30000)

    projections, indexer, attention = sparse_floor.phases(call, [30000, 100])

    weights = 6144 * (2624 + 160 + 2048) + 2048 * (2048 + 4096) + 3584 * 512
    assert projections == (2 * weights + 4 * 6144 * 2, 4 * 2 * weights)
    assert indexer == (30100 * 132, (29999 + 30000 + 99 + 100) * 32 * 128)
    assert attention == ((2048 + 100) * 1152, (2 * 2048 + 99 + 100) * 8 * 2176)


def test_the_floor_of_a_short_prefill_is_that_of_the_expanded_form():
    call = LayerCall("", deploy("deepseek-v3.2", 8), 1, 1024, 1024)

    assert sparse_floor.phases(call, [1024])[-1].flops == 1024 * 1025 // 2 * 16 * 2 * (192 + 128)


@pytest.fixture
def timed(kernels, replays, monkeypatch):
    monkeypatch.setattr(layer_on_gpu.floor, "reader", lambda folder: lambda source: source)
    return lambda call: layer.time_layer(call, Path(kernels.__file__).parent, Path())


def test_a_row_has_a_floor_and_a_baseline_and_rows_that_are_not_picked_cool_nothing(timed, replays):
    call = small("deepseek-v3.2", (1, 1, 4000))

    answer = timed(call)

    sets, _, sources, _ = replays
    read = sum(one["source"].nbytes for one in sources)
    assert (answer.time_us, answer.chained_us, answer.baseline_us) == (6, 6, 6)
    assert 6 <= answer.floor_us < 7  # the read, and the fixture's 1 us for attention's FLOPs
    assert sets[0]["kv_cache"].nbytes > timer.L2_MULTIPLE << 20 > read / len(sets)
    assert read >= timer.L2_MULTIPLE << 20


def test_a_baseline_that_does_not_fit_or_would_take_too_long_costs_only_itself(timed, monkeypatch):
    def exhaust(*arguments):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch:
        patch.setattr(layer, "MOST_RACED_US", 5)
        slow = timed(LOOSEST).figures()
    monkeypatch.setattr(layer, "sparse_baseline", exhaust)

    for figures in (slow, timed(LOOSEST).figures()):
        assert (figures["time_us"], figures["baseline_us"], figures["speedup"]) == (6, None, None)


def test_a_wrong_layer_is_not_timed(timed, replays, monkeypatch):
    monkeypatch.setattr(layer, "as_emitted", lambda layer, **tensors: 1.2 * layer(**tensors))

    assert "relative error" in timed(LOOSEST).reason
    assert not replays


@pytest.mark.gpu
@pytest.mark.parametrize(("model", "kv_dtype"), [("deepseek-v3.2", "fp8"), ("glm-5", "bf16")])
def test_on_a_gpu_the_layer_lies_between_its_floor_and_the_baseline(cli, model, kv_dtype):
    sizes = "kv_len=32768", "batch=8,q_len=3,kv_len=8192", "q_len=1024", "q_len=4096", "batch=65536,kv_len=131072"

    flags = f"--model={model}", "--tp=8", f"--kv-dtype={kv_dtype}", "--json", "--allow-busy"
    outcome = cli("bench", "layer", *flags, *(f"--shape={size}" for size in sizes))

    assert outcome.status == 0, outcome.stderr
    report = outcome.json()
    assert [row["shape"]["q_len"] for row in report["rows"]] == [1, 3, 1024, 4096]
    assert all(5 < row["floor_us"] < row["time_us"] < row["baseline_us"] for row in report["rows"]), report["rows"]
    assert [row["shape"]["batch"] for row in report["skipped"]] == [65536]
