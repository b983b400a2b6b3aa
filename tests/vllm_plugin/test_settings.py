"""Settings other than the defaults, each of which changes what the layer is given or how it is called."""

import pytest
import torch

from tests.vllm_plugin.judging import Judge, Served, kind_of
from tests.vllm_plugin.models import DENSE, SPARSE, prompts_of

pytestmark = pytest.mark.slow
MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}
DRAFTED = {"num_nextn_predict_layers": 1}


def graphs(kind, **others):
    return {"compilation_config": {"cudagraph_mode": kind, **others}}


CASES = {  # the model, changes to its config, the engine's settings, and how decodes then run
    "float16": (DENSE, {"dtype": "float16"}, {}, "full"),
    "pages-of-16": (DENSE, {}, {"block_size": 16}, "full"),
    "pages-of-256": (DENSE, {}, {"block_size": 256}, "full"),
    "sparse-pages-of-128": (SPARSE, {}, {"block_size": 128}, "full"),
    "synchronous": (DENSE, {}, {"async_scheduling": False}, "full"),
    "piecewise-only": (DENSE, {}, graphs("PIECEWISE"), "piecewise"),
    "sparse-piecewise-only": (SPARSE, {}, graphs("PIECEWISE"), "piecewise"),
    "full-asked-for-all": (DENSE, {}, graphs("FULL"), "full"),
    "full-uncompiled": (DENSE, {}, graphs("FULL_DECODE_ONLY", mode=0), "full"),
    "inductor": (DENSE, {}, graphs("NONE", backend="inductor"), "eager"),
    "inductor-fp8": (DENSE, {"fp8": True}, graphs("NONE", backend="inductor"), "eager"),
    "drafts-past-top-k": (SPARSE, DRAFTED | {"index_share_for_mtp_iteration": True}, MTP, "full"),
    "drafts-on-fp8": ("deepseek-v3.2", DRAFTED | {"fp8": True}, MTP | {"kv_cache_dtype": "fp8"}, "full"),
    "drafts-on-two-ranks": (SPARSE, DRAFTED, MTP | {"tensor_parallel_size": 2}, "full"),
}


@pytest.mark.parametrize("case", CASES)
def test_the_logits_stay_those_of_float32(launch, model, device, case):
    name, changes, settings, decodes = CASES[case]
    served = launch.served(model(name, **changes), **settings)

    steps = served.check(prompts_of(device, 5, 60, 250), 8)

    assert kind_of(steps[-1]) == decodes


@pytest.mark.parametrize("name", [DENSE, "deepseek-v2-lite", "deepseek-v3.2"])
def test_graphs_follow_reloaded_fp8_weights(launch, model, device, name):
    """Their scales, and the 16-bit kv_b_proj, are copies."""
    served, other = launch.served(model(name, fp8=True)), model(name, fp8=True, seed=1)

    served.each("on_workers", "reload_weights", weights_path=str(other))
    served.judge = Judge(other, device)

    assert kind_of(served.check(prompts_of(device, 5, 150), 4)[-1]) == "full"


def test_graphs_follow_the_scale_of_an_fp8_cache(launch, model, device):
    """It is set directly, as vLLM loads none for MLA from a checkpoint of these kinds."""
    engine, scale, [prompt] = launch.engine(model(DENSE), kv_cache_dtype="fp8"), 0.05, prompts_of(device, 70)
    engine.on_workers("set_cache_scale", scale)

    steps = Served(Judge(model(DENSE), device, fp8_cache=True), device, engine).check([prompt], 4)

    assert kind_of(steps[-1]) == "full"
    latents = [pages.flatten(0, -2)[:, :512] for pages in engine.on_workers("cached_pages", prompt)[0].values()]
    spreads = [latent[: len(prompt) + 3].view(torch.float8_e4m3fn).float().std(1) for latent in latents]
    assert torch.cat(spreads).tolist() == pytest.approx([1 / scale] * 2 * (len(prompt) + 3), rel=0.1)
