"""What a deployment turns on, on a dense model that vLLM compiles and a sparse one whose graphs it breaks."""

import pytest

from tests.vllm_plugin.judging import kind_of
from tests.vllm_plugin.models import BUDGET, DENSE, LONGEST, PAGE, SCALES, SPARSE, prompts_of


@pytest.fixture(scope="module", params=[DENSE, SPARSE])
def name(request):
    return request.param


@pytest.fixture(scope="module")
def served(launch_for_module, model, name, device):
    """Its cache holds one request of the longest length, and two pages more."""
    pages = LONGEST * SCALES[device] // PAGE + 3
    return launch_for_module.served(model(name), block_size=PAGE, num_gpu_blocks_override=pages)


def test_a_long_prompt_goes_in_chunks_beside_decodes(served, device):
    prompts = prompts_of(device, 3, 9, 300, seed=10)

    steps = served.check(prompts, 4)

    chunks = [step for step in steps if max(step["counts"]) > 16]
    assert len(chunks) == 3 and sum(chunks[1]["counts"]) == BUDGET * SCALES[device]
    assert chunks[-1]["counts"].count(1) == 2


def test_graphs_serve_padded_batches_and_follow_their_lengths(served, device):
    """The decodes pass the end of a page, and the second batch has other pages, lengths and padding."""
    first = served.check([prompts_of("cpu", length, seed=20)[0] for length in (PAGE - 3, 2, 7)], 6)
    second = served.check(prompts_of(device, 4, 7, seed=30), 3)

    assert all(kind_of(step) == "full" for step in first[1:] + second[1:])
    assert kind_of(second[0]) == "piecewise"
    assert {rows for _, rows in second[0]["calls"]} == {16} and sum(second[0]["counts"]) == 11


def test_torch_compile_splits_the_model_at_our_layers(served, name):
    pieces = served.judge.reference.config["num_hidden_layers"] + 1 if name == DENSE else 0
    assert served.ours.compiled_pieces() == pieces


def test_a_cached_prefix_is_not_computed_again(served, device):
    prefix, *ends = prompts_of(device, 200, 9, 30, 1, seed=40)
    served.check([prefix], 1)

    steps = served.check([prefix + end for end in ends], 3)

    assert [reused for step in steps for reused in step["reused"]] == [len(prefix) // PAGE * PAGE] * 3


def test_requests_may_share_pages_that_the_same_step_fills(served, device):
    prefix, *ends = prompts_of(device, 70, 9, 12, seed=50)

    steps = served.check([prefix + end for end in ends], 2)

    assert steps[0]["reused"] == [0, len(prefix) // PAGE * PAGE]


def test_a_preempted_request_resumes(served, device):
    half = (LONGEST * SCALES[device] // PAGE + 2) // 2 * PAGE
    prompts = [(prompt * 2)[: half - 4] for prompt in prompts_of(device, 200, 200, seed=60)]

    steps = served.check(prompts, 10)

    assert any(step["preempted"] for step in steps)


def test_graphs_follow_reloaded_weights(served, model, name, device):
    """It leaves the engine as it found it."""
    judge, prompts = served.judge, prompts_of(device, 11, 150, seed=70)
    for seed in (1, 0):
        folder = model(name, seed=seed)
        served.each("on_workers", "reload_weights", weights_path=str(folder))
        served.each("on_llm", "reset_prefix_cache")
        served.judge = type(judge)(folder, device)

        steps = served.check(prompts, 3)

        assert kind_of(steps[-1]) == "full"
