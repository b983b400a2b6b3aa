"""The tests' models and engine sizes. A GPU gets real widths and long prompts, so that its tuned kernels serve."""

import transformers

from benchmarks.serving.checkpoints import MODELS, config_of
from benchmarks.serving.engine import prompt_of

SCALES = {"cpu": 1, "cuda": 16}  # of lengths
VOCABULARY, PAGE, BUDGET, TOP_K, LONGEST = 512, 64, 128, 128, 384  # the last three are lengths
RANK_HEADS = {"deepseek-v3": 16, "kimi-k2": 8, "deepseek-v3.2": 16, "glm-5": 8}  # at tensor-parallel size 8
DENSE, SPARSE = "deepseek-v3", "glm-5"


def small_config(name, device, **changes):
    """Its last layer has experts, which all serve each token: a near tie in routing would swamp the logits' error."""
    config = {"layers": 2, "first_k_dense_replace": 1, "vocab_size": VOCABULARY}
    if device == "cpu":
        config |= {"hidden_size": 256, "num_attention_heads": 4, "q_lora_rank": MODELS[name]["q_lora_rank"] and 128}
    else:
        config["num_attention_heads"] = RANK_HEADS.get(name, MODELS[name]["num_attention_heads"])
    if "index_topk" in MODELS[name]:
        config |= {"index_topk": TOP_K * SCALES[device]} | ({"index_n_heads": 16} if device == "cpu" else {})
    if name == "glm-5":
        config |= {"layers": 3, "first_k_dense_replace": 2, "indexer_types": ["full", "shared", "full"]}
    return config_of(name, **config | changes)


def llama_draft(folder, method):
    """The speculative_config of a draft with no MLA and dummy weights, for a CPU's model. eagle3 needs three layers."""
    config = dict(hidden_size=256, intermediate_size=256, num_attention_heads=4, num_hidden_layers=1, dtype="bfloat16")
    config["architectures"] = ["LlamaForCausalLMEagle3" if method == "eagle3" else "LlamaForCausalLM"]
    if method == "eagle3":
        config |= {"eagle_aux_hidden_state_layer_ids": [1, 2], "num_aux_hidden_states": 2}
    transformers.LlamaConfig(**config, vocab_size=VOCABULARY).save_pretrained(folder)
    dummy = {"load_format": "dummy"}
    return {"method": method, "model": str(folder), "num_speculative_tokens": 2, "draft_load_config": dummy}


def engine_sizes(device):
    """The cache holds at least four of the longest requests. A GPU keeps vLLM's default graphs and warm-up."""
    scale = SCALES[device]
    sizes = {"max_model_len": LONGEST * scale, "max_num_batched_tokens": BUDGET * scale, "max_num_seqs": 8}
    sizes |= {"kv_cache_memory_bytes": 4 * LONGEST * scale * 4 * 1284, "gpu_memory_utilization": 0.02}
    if device == "cpu":
        sizes |= {"cudagraph_capture_sizes": [4, 16], "kernel_config": {"enable_jit_warmup": False}}
    return sizes


def prompts_of(device, *lengths, seed=0):
    """Those of over 16 tokens grow with the device's scale."""
    scaled = [length * SCALES[device] + SCALES[device] // 2 if length > 16 else length for length in lengths]
    return [prompt_of(length, seed + number, VOCABULARY) for number, length in enumerate(scaled)]
