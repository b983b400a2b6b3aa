"""Each model, kind of weights and kind of cache, through chunked prefill, mixed steps and decode."""

import itertools

import pytest

from benchmarks.serving.checkpoints import MODELS, Reference, rms
from tests.vllm_plugin.models import LONGEST, SCALES, prompts_of

IN_CI = {
    ("deepseek-v2-lite", "bf16", "fp8"), ("kimi-k2", "fp8", "auto"), ("glm-4.7-flash", "bf16", "auto"),
    ("deepseek-v3.2", "fp8", "fp8"),
}  # fmt: skip
CASES = [
    pytest.param(*case, marks=() if case in IN_CI else pytest.mark.slow)
    for case in itertools.product(MODELS, ("bf16", "fp8"), ("auto", "fp8"))
]


@pytest.mark.parametrize(("name", "weights", "cache"), CASES)
def test_a_model_gives_the_logits_of_float32(launch, model, device, name, weights, cache):
    folder = model(name, fp8=weights == "fp8")
    served = launch.served(folder, kv_cache_dtype=cache, enforce_eager=device == "cpu")
    prompts = prompts_of(device, 5, 70, 250)

    steps = served.check(prompts, 6)

    assert any(1 in step["counts"] and max(step["counts"]) > 1 for step in steps)
    if "index_topk" in MODELS[name]:
        dense = Reference(folder, device, index_topk=LONGEST * SCALES[device])
        distances = [rms(one.differences(prompts[2], served.answers[2])) for one in (served.judge.reference, dense)]
        assert distances[0] < distances[1] / 2, "it is nearly as close to attention over all keys"
