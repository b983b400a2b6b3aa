"""Several ranks of one engine. On the CPU they talk through gloo."""

import pytest

from tests.vllm_plugin.judging import kind_of
from tests.vllm_plugin.models import DENSE, SPARSE, prompts_of

TENSOR = {"tensor_parallel_size": 2}
CASES = {
    "dense": (DENSE, {}, TENSOR),
    "sparse": (SPARSE, {}, TENSOR),
    "no-q-lora": ("deepseek-v2-lite", {}, TENSOR),
    "fp8": ("glm-4.7-flash", {"fp8": True}, TENSOR),
    "sparse-fp8": ("deepseek-v3.2", {"fp8": True}, TENSOR | {"kv_cache_dtype": "fp8"}),
    "dense-experts": (DENSE, {}, TENSOR | {"enable_expert_parallel": True}),
    "sparse-experts": (SPARSE, {}, TENSOR | {"enable_expert_parallel": True}),
    "dense-pipeline": (DENSE, {}, {"pipeline_parallel_size": 2}),
    "sparse-pipeline": (SPARSE, {}, {"pipeline_parallel_size": 2}),
}


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=() if case == "dense" else pytest.mark.slow) for case in CASES]
)
def test_two_ranks_give_the_logits_of_float32(launch, model, device, case):
    name, changes, settings = CASES[case]
    served = launch.served(model(name, **changes), **settings)

    steps = served.check(prompts_of(device, 5, 60, 150), 4)

    assert len(served.ours.on_workers("report")) == 2
    assert {"eager", "full"} <= set(map(kind_of, steps))
