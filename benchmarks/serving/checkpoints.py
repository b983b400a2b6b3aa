"""Checkpoints with random weights, and their logits in float32 by transformers.

vLLM's own dummy weights are all within 0.001 of zero, norms too, so attention would not show in their logits.
"""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from .engine import Answer

Config = dict[str, Any]
CYCLE = 4  # see `write`


def yarn(factor: int, beta_fast: int = 32, mscale: float = 1.0) -> Config:
    scaling = {"type": "yarn", "factor": factor, "beta_fast": beta_fast, "beta_slow": 1, "mscale": mscale}
    scaling |= {"mscale_all_dim": mscale, "original_max_position_embeddings": 4096}
    return {"rope_scaling": scaling, "max_position_embeddings": 4096 * factor}


V3 = {
    "architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3", "dtype": "bfloat16", "hidden_act": "silu",
    "hidden_size": 7168, "num_attention_heads": 128, "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64, "v_head_dim": 128, "rms_norm_eps": 1e-6, "rope_theta": 10000, **yarn(40),
    "num_hidden_layers": 61, "num_nextn_predict_layers": 0, "vocab_size": 129280, "tie_word_embeddings": False,
    "intermediate_size": 18432, "first_k_dense_replace": 3, "moe_layer_freq": 1, "moe_intermediate_size": 2048,
    "n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4,
    "topk_method": "noaux_tc", "scoring_func": "sigmoid", "norm_topk_prob": True, "routed_scaling_factor": 2.5,
    "bos_token_id": 0, "eos_token_id": 1,
}  # fmt: skip
GLM = {"qk_nope_head_dim": 192, "v_head_dim": 256, "rope_theta": 1e6, "rope_scaling": None, "rms_norm_eps": 1e-5}
INDEXER = {"index_topk": 2048, "index_n_heads": 64, "index_head_dim": 128}
MODELS: dict[str, Config] = {
    "deepseek-v2-lite": V3 | yarn(40, mscale=0.707) | {
        "architectures": ["DeepseekV2ForCausalLM"], "model_type": "deepseek_v2", "hidden_size": 2048,
        "num_attention_heads": 16, "q_lora_rank": None, "num_hidden_layers": 27, "vocab_size": 102400,
        "intermediate_size": 10944, "first_k_dense_replace": 1, "moe_intermediate_size": 1408, "n_routed_experts": 64,
        "n_shared_experts": 2, "num_experts_per_tok": 6, "n_group": 1, "topk_group": 1, "topk_method": "greedy",
        "scoring_func": "softmax", "norm_topk_prob": False, "routed_scaling_factor": 1.0,
    },
    "deepseek-v3": V3,
    "kimi-k2": V3 | yarn(32, beta_fast=1) | {"model_type": "kimi_k2", "num_attention_heads": 64, "rope_theta": 50000},
    "glm-4.7-flash": V3 | GLM | {
        "architectures": ["Glm4MoeLiteForCausalLM"], "model_type": "glm4_moe_lite", "hidden_size": 2048,
        "num_attention_heads": 20, "q_lora_rank": 768,
    },
    "deepseek-v3.2": V3 | INDEXER | {"architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v32"},
    "glm-5": V3 | GLM | INDEXER | {
        "architectures": ["GlmMoeDsaForCausalLM"], "model_type": "glm_moe_dsa", "hidden_size": 6144,
        "num_attention_heads": 64, "q_lora_rank": 2048, "index_n_heads": 32, "indexer_rope_interleave": True,
    },
}  # fmt: skip
"""Each has its model's attention. Only DeepSeek's have their real depth, vocabulary and experts too."""

FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def config_of(model: str, *, layers: int | None = None, fp8: bool = False, **changes: Any) -> Config:
    """With `layers`, all but attention is small, and only layers from `first_k_dense_replace` on have experts."""
    config = dict(MODELS[model])
    if layers:
        config |= {"num_hidden_layers": layers, "first_k_dense_replace": layers + 1, "vocab_size": 4096}
        config |= {"intermediate_size": 256, "moe_intermediate_size": 256, "n_shared_experts": 1}
        config |= {"n_routed_experts": 4, "num_experts_per_tok": 4, "n_group": 1, "topk_group": 1}
    if fp8:
        config["quantization_config"] = FP8 | ({"scale_fmt": "ue8m0"} if model == "deepseek-v3.2" else {})
    config |= changes
    if config["model_type"].startswith("glm"):
        dense = config["first_k_dense_replace"]
        config["mlp_layer_types"] = ["dense" if n < dense else "sparse" for n in range(config["num_hidden_layers"])]
    return config | {"num_key_value_heads": config["num_attention_heads"]}


def shapes_of(config: Config, layer: int) -> Iterator[tuple[str, tuple[int, ...]]]:
    """A layer's tensors. Those from `num_hidden_layers` on are draft layers."""
    hidden, heads, rank = config["hidden_size"], config["num_attention_heads"], config["q_lora_rank"]
    nope, value, is_draft = config["qk_nope_head_dim"], config["v_head_dim"], layer >= config["num_hidden_layers"]

    def mlp(name: str, width: int) -> dict[str, tuple[int, ...]]:
        wide = width, hidden
        return {f"{name}.gate_proj": wide, f"{name}.up_proj": wide, f"{name}.down_proj": (hidden, width)}

    attention: dict[str, tuple[int, ...]] = {
        "kv_a_proj_with_mqa": (576, hidden), "kv_a_layernorm": (512,), "kv_b_proj": (heads * (nope + value), 512),
        "q_b_proj" if rank else "q_proj": (heads * (nope + 64), rank or hidden), "o_proj": (hidden, heads * value),
    }  # fmt: skip
    if rank:
        attention |= {"q_a_proj": (rank, hidden), "q_a_layernorm": (rank,)}
    if "index_topk" in config and (
        is_draft or "indexer_types" not in config or config["indexer_types"][layer] == "full"
    ):
        attention |= {"indexer.wq_b": (config["index_n_heads"] * 128, rank), "indexer.wk": (128, hidden)}
        attention |= {"indexer.weights_proj": (config["index_n_heads"], hidden), "indexer.k_norm": (128,)}
        yield "self_attn.indexer.k_norm.bias", (128,)
    shapes = {f"self_attn.{name}": shape for name, shape in attention.items()}
    shapes |= {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    if layer < config["first_k_dense_replace"]:
        shapes |= mlp("mlp", config["intermediate_size"])
    else:
        experts, width = config["n_routed_experts"], config["moe_intermediate_size"]
        shapes |= {"mlp.gate": (experts, hidden)} | mlp("mlp.shared_experts", width * config["n_shared_experts"])
        for expert in range(experts):
            shapes |= mlp(f"mlp.experts.{expert}", width)
        if config["topk_method"] == "noaux_tc":
            yield "mlp.gate.e_score_correction_bias", (experts,)
    if is_draft:
        shapes |= dict.fromkeys(("enorm", "hnorm", "shared_head.norm"), (hidden,)) | {"eh_proj": (hidden, 2 * hidden)}
    yield from ((f"{name}.weight", shape) for name, shape in shapes.items())


def quantised(weight: Tensor, ue8m0: bool) -> tuple[Tensor, Tensor]:
    rows, columns = weight.shape
    blocks = torch.nn.functional.pad(weight, (0, 0, 0, -rows % 128)).view(-1, 128, columns // 128, 128)
    scale = blocks.abs().amax((1, 3), keepdim=True) / 448
    scale = scale.log2().ceil().exp2() if ue8m0 else scale
    return (blocks / scale).view(-1, columns)[:rows].to(torch.float8_e4m3fn), scale[:, 0, :, 0]


def write(folder: Path, config: Config, device: str = "cpu", *, seed: int = 0, habit: float = 0) -> Path:
    """The logits have a spread of 1. `habit` raises that of each token's successor, in cycles of CYCLE tokens.

    A draft layer shares the habit, so that some speculated tokens are accepted.
    """
    generator = torch.Generator(device).manual_seed(seed)
    hidden, vocabulary, dtype = config["hidden_size"], config["vocab_size"], getattr(torch, config["dtype"])
    quantization = config.get("quantization_config")

    def drawn(name: str, shape: tuple[int, ...]) -> Tensor:
        normal = torch.randn(shape, generator=generator, device=device)
        if name == "eh_proj.weight":
            return torch.eye(*shape, device=device) + normal / shape[1] ** 0.5 / 4
        return normal / shape[1] ** 0.5 if len(shape) == 2 else normal / 10 + name.endswith("weight")

    def save(name: str, tensors: dict[str, Tensor]) -> None:
        stored = {}
        for key, tensor in tensors.items():
            is_projection = "_proj" in key or key.endswith(("wq_b.weight", "wk.weight"))
            if quantization and is_projection and not key.endswith(("weights_proj.weight", "eh_proj.weight")):
                stored[key], stored[f"{key}_scale_inv"] = quantised(tensor, "scale_fmt" in quantization)
            else:
                stored[key] = tensor.to(dtype)
        save_file({key: one.contiguous().cpu() for key, one in stored.items()}, folder / f"{name}.safetensors")

    folder.mkdir(parents=True)
    embedding, head = drawn("", (vocabulary, hidden)) * hidden**0.5, drawn("", (vocabulary, hidden))
    head += habit / hidden * embedding.view(-1, CYCLE, hidden).roll(1, 1).flatten(0, 1)
    norm = drawn("weight", (hidden,))
    save("ends", {"model.embed_tokens.weight": embedding, "model.norm.weight": norm, "lm_head.weight": head})
    for layer in range(config["num_hidden_layers"] + config["num_nextn_predict_layers"]):
        tensors = {name: drawn(name, shape) for name, shape in shapes_of(config, layer)}
        if layer >= config["num_hidden_layers"]:
            tensors |= {"embed_tokens.weight": embedding, "shared_head.head.weight": head}
        save(f"layer-{layer}", {f"model.layers.{layer}.{name}": tensor for name, tensor in tensors.items()})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def in_float32(file: Path, device: str) -> dict[str, Tensor]:
    """A file's tensors as transformers holds them, with the experts stacked."""
    tensors = {name: tensor.float() for name, tensor in load_file(file, device).items()}
    for name in [name for name in tensors if name.endswith("_scale_inv")]:
        weight = tensors[name.removesuffix("_scale_inv")]
        weight *= tensors.pop(name).repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(weight)]
    for name in [name for name in tensors if name.endswith("mlp.gate.weight")]:
        experts, numbers = name.replace("gate.weight", "experts"), range(len(tensors[name]))
        gate, up, down = (
            torch.stack([tensors.pop(f"{experts}.{number}.{part}_proj.weight") for number in numbers])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{experts}.gate_up_proj": torch.cat([gate, up], 1), f"{experts}.down_proj": down}
    return tensors


def model_of(config: Config, tensors: dict[str, Tensor], device: str) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    settings = {key: value for key, value in config.items() if key not in ("quantization_config", "dtype")}
    settings["model_type"] = settings["model_type"].replace("kimi_k2", "deepseek_v3")
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings), dtype=torch.float32)
    model.load_state_dict(tensors, assign=True)
    model.set_experts_implementation("eager")
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(device)
    return model.eval()


class Reference:
    """transformers in float32, on the stored weights."""

    def __init__(self, folder: Path, device: str = "cpu", **changes: Any) -> None:
        self.config, self.device = json.loads((folder / "config.json").read_text()) | changes, device
        self.folder = folder
        files = ["ends", *(f"layer-{layer}" for layer in range(self.config["num_hidden_layers"]))]
        tensors = {k: v for name in files for k, v in in_float32(folder / f"{name}.safetensors", device).items()}
        self.model = model_of(self.config, tensors, device)

    @torch.no_grad()
    def differences(self, prompt: Sequence[int], answer: Answer) -> Tensor:
        """Of the answer's largest logits from those that its own tokens give here: [tokens, logits]."""
        tokens = torch.tensor([[*prompt, *answer["tokens"][:-1]]], device=self.device)
        logits = self.model(tokens, logits_to_keep=len(answer["tokens"]), use_cache=False).logits[0].cpu()
        return torch.tensor(answer["logits"]) - logits.gather(1, torch.tensor(answer["largest"]))


def rms(values: Tensor) -> float:
    return values.float().square().mean().sqrt().item()
