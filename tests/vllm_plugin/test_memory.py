"""Start-up as vLLM does it by default, with its profile and warm-up, and giving the memory back.

vLLM reads the whole card's free memory in both, so on a GPU nothing else may run beside these tests.
"""

import pytest

from tests.vllm_plugin.judging import Judge, Served, kind_of
from tests.vllm_plugin.models import DENSE, SPARSE, prompts_of

PROFILED = {"kv_cache_memory_bytes": None, "kernel_config": {"enable_jit_warmup": True}}


@pytest.mark.parametrize("name", [pytest.param(DENSE, marks=pytest.mark.slow), SPARSE])
def test_the_runs_that_size_the_cache_leave_a_sound_engine(launch, model, device, name):
    """They capture graphs on a small cache, which is then replaced."""
    engine = launch.engine(model(name), **PROFILED, gpu_memory_utilization=0.02 if device == "cpu" else 0.3)

    steps = Served(Judge(model(name), device), device, engine).check(prompts_of(device, 5, 150), 3)

    assert kind_of(steps[-1]) == "full"


@pytest.mark.parametrize("level", [1, 2])
@pytest.mark.parametrize("name", [DENSE, SPARSE])
def test_an_engine_wakes_from_sleep(launch, model, device, name, level):
    """Level 2 discards the weights, which are then loaded again."""
    if device == "cpu":
        pytest.skip("sleep mode unmaps memory through the CUDA driver")
    served, prompts = launch.served(model(name), enable_sleep_mode=True), prompts_of(device, 5, 150)
    served.check(prompts, 3)

    for engine in served.ours, served.stock:  # in turn, as each requires that the card's free memory grows
        engine.on_llm("sleep", level)
        engine.on_llm("wake_up")
    if level == 2:
        served.each("on_workers", "reload_weights")

    assert kind_of(served.check(prompts, 3)[-1]) == "full"
