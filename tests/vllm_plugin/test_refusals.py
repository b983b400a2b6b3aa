"""What the plug-in does not serve: vLLM keeps its own attention, or stops, and one line says why."""

import pytest

from benchmarks.serving.checkpoints import yarn
from benchmarks.serving.children import ChildError
from benchmarks.serving.environment import BACKEND
from tests.vllm_plugin.choosing import add_a_second_package, chosen_backend, pretend_version, traces_of_the_plugin
from tests.vllm_plugin.judging import Judge
from tests.vllm_plugin.models import DENSE, SPARSE, llama_draft, prompts_of

pytestmark = pytest.mark.parametrize("device", ["cpu"], indirect=True)

KEEPS = f"{BACKEND} keeps vLLM's own attention: "
PER_TENSOR = {"quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic"}}
MLP_LORA = {"enable_lora": True, "lora_target_modules": ["gate_up_proj", "down_proj"]}


def rope(**changes):
    return {"rope_scaling": {key: one for key, one in (yarn(40)["rope_scaling"] | changes).items() if one is not None}}


def require_kept(child, folder, cause, **settings):
    name, is_asked = child(chosen_backend, folder, "cpu", attention_backend=BACKEND, **settings)
    [line] = [line for line in child.log.splitlines() if KEEPS in line]
    assert name != BACKEND and not is_asked and cause in line


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"enable_lora": True}, "LoRA on attention"),
        ({"enable_lora": True, "lora_target_modules": ["down_proj", "self_attn.o_proj"]}, "LoRA on attention"),
        ({"tensor_parallel_size": 2, "decode_context_parallel_size": 2}, "context parallelism"),
        ({"enable_dbo": True, "all2all_backend": "deepep_low_latency"}, "micro-batches"),
        ({"cpu_offload_gb": 1}, "offloading weights"),
        ({"quantization": "fp8"}, "quantisation that config.json does not describe"),
        ({"attention_config": {"use_non_causal": True}}, "non-causal attention not supported"),
        ({"kv_cache_dtype": "fp8", "kv_cache_dtype_skip_layers": ["0"]}, "--kv-cache-dtype-skip-layers"),
    ],
)
def test_a_feature_that_is_not_served_keeps_vllms_attention(launch, model, settings, cause):
    require_kept(launch.child(), model(DENSE), cause, **settings)


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        (DENSE, {"attn_logit_softcapping": 30}, "attn_logit_softcapping is 30, which is not supported"),
        (DENSE, PER_TENSOR, "weight_block_size"),
        (DENSE, {"rope_interleave": False}, "rope_interleave differently"),
        (DENSE, rope(truncate=False), "truncate differently"),
        (DENSE, rope(attention_factor=1.5), "attention_factor differently"),
        (DENSE, rope(mscale=None), "mscale differently"),
        (SPARSE, {"indexer_rope_interleave": None}, "indexer_rope_interleave differently"),
    ],
)
def test_a_model_that_would_give_other_numbers_keeps_vllms_attention(launch, model, name, changes, cause):
    require_kept(launch.child(), model(name, **changes), cause)


def test_a_draft_model_with_its_own_mla_keeps_vllms_attention(launch, model):
    head = model(DENSE, num_nextn_predict_layers=1)
    draft = {"method": "eagle", "model": str(head), "num_speculative_tokens": 2}
    require_kept(launch.child(), model(DENSE), "a draft model with MLA", speculative_config=draft)


def test_batch_invariance_keeps_vllms_attention(launch, model):
    require_kept(launch.child(VLLM_BATCH_INVARIANT="1"), model(DENSE), "VLLM_BATCH_INVARIANT")


def test_hisparse_keeps_vllms_attention(launch, model):
    asked = {"hisparse_config": {"auto_total_host_mem_gib": 1}}
    require_kept(launch.child(), model(SPARSE), "HiSparse not supported", attention_config=asked)


def test_adaptive_verification_keeps_vllms_attention(launch, model):
    draft = {"method": "mtp", "num_speculative_tokens": 2, "enable_adaptive_verification": True}
    head = model(SPARSE, num_nextn_predict_layers=1)
    require_kept(launch.child(), head, "adaptive verification", speculative_config=draft)


def test_two_packages_must_be_told_apart(launch, model, tmp_path):
    (child := launch.child())(add_a_second_package, tmp_path)
    require_kept(child, model(DENSE), "mla_kernels and other_kernels")


def test_what_leaves_attention_alone_is_served(launch, model):
    child, asked = launch.child(), {"attention_backend": BACKEND}
    assert child(chosen_backend, model(DENSE), "cpu", **asked, **MLP_LORA) == (BACKEND, True)
    name, is_asked = child(chosen_backend, model(DENSE), "cpu", **asked, is_draft=True)
    assert name != BACKEND and is_asked and KEEPS not in child.log


def test_a_draft_model_of_another_family_leaves_the_server_its_backend(launch, model, tmp_path):
    """The backend is in the key of vLLM's compile cache."""
    child, draft = launch.child(), llama_draft(tmp_path, "draft_model")
    asked = {"attention_backend": BACKEND, "speculative_config": draft, "max_model_len": 384}

    name, is_asked = child(chosen_backend, model(DENSE), "cpu", **asked, is_draft=True)

    assert name != BACKEND and is_asked and KEEPS not in child.log


def test_a_card_with_no_rows_is_served_by_vllm(launch, model, device):
    child, prompts = launch.child(TILEFIT_UNTUNED=None), prompts_of(device, 20)
    answers, [report] = launch.engine(model(DENSE), child, enforce_eager=True).generate(prompts, 2)
    assert BACKEND not in report["backends"] and not any(step["calls"] for step in report["steps"])
    assert f"{KEEPS}mla_kernels has no measured rows of mla_decode" in child.log
    Judge(model(DENSE), device).error(prompts, answers)


def test_without_the_flag_the_plugin_only_adds_its_name(launch, model):
    child = launch.child()
    assert child(chosen_backend, model(DENSE), "cpu")[0] != BACKEND
    assert child(traces_of_the_plugin) == []
    child(chosen_backend, model(DENSE), "cpu", attention_backend=BACKEND)
    assert "_adopt" in child(traces_of_the_plugin)


def test_an_untested_vllm_stops_only_if_the_backend_is_chosen(launch, model):
    (child := launch.child())(pretend_version, "0.37.0")
    assert child(chosen_backend, model(DENSE), "cpu")[0] != BACKEND
    with pytest.raises(ChildError, match=r"is for vLLM 0\.36, not 0\.37\.0"):
        child(chosen_backend, model(DENSE), "cpu", attention_backend=BACKEND)
