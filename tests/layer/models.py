"""Small models with the presets' real head widths and RoPE, and random checkpoints of them."""

import torch

from autotune.files import read_yaml
from autotune.workloads.models import presets

FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def yarn(factor, beta_fast=32, mscale=1.0):
    return {
        "type": "yarn", "factor": factor, "beta_fast": beta_fast, "beta_slow": 1,
        "mscale": mscale, "mscale_all_dim": mscale, "original_max_position_embeddings": 4096,
    }  # fmt: skip


ROPES = {
    "deepseek-v2-lite": {"rope_theta": 1e4, "rope_scaling": yarn(40, mscale=0.707)},
    "deepseek-v3": {"rope_theta": 1e4, "rope_scaling": yarn(40)},
    "kimi-k2": {"rope_theta": 5e4, "rope_scaling": yarn(32, beta_fast=1)},
    "glm-4.7-flash": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
}
SPARSE_ROPES = {"deepseek-v3.2": ROPES["deepseek-v3"], "glm-5": ROPES["glm-4.7-flash"]}


def config_of(name, **changes):
    preset = read_yaml(presets()[name])
    small = {"hidden_size": 192, "num_attention_heads": 4, "q_lora_rank": preset["q_lora_rank"] and 128}
    return preset | {"quantization_config": None} | small | (ROPES | SPARSE_ROPES)[name] | changes


def checkpoint(config, dtype=torch.float16, device="cpu"):
    """Norm weights are far from 1, so that the softmax is sharp and a wrong scale or angle shows."""
    hidden, heads, rank = config["hidden_size"], config["num_attention_heads"], config["q_lora_rank"]
    nope, value = config["qk_nope_head_dim"], config["v_head_dim"]
    shapes = {
        "kv_a_proj_with_mqa": (576, hidden),
        "kv_a_layernorm": (512,),
        "kv_b_proj": (heads * (nope + value), 512),
        "o_proj": (hidden, heads * value),
        "q_b_proj" if rank else "q_proj": (heads * (nope + 64), rank or hidden),
        **({"q_a_proj": (rank, hidden), "q_a_layernorm": (rank,)} if rank else {}),
    }
    if config.get("index_topk"):
        count = config["index_n_heads"]
        indexer = {"wq_b": (count * 128, rank), "wk": (128, hidden), "weights_proj": (count, hidden), "k_norm": (128,)}
        shapes |= {f"indexer.{name}": shape for name, shape in indexer.items()}
    drawn = {f"{name}.weight": torch.randn(shape, device=device) for name, shape in shapes.items()}
    weights = {name: (x * x.shape[1] ** -0.5 if x.dim() == 2 else 1.2 + 0.3 * x).to(dtype) for name, x in drawn.items()}
    if config.get("index_topk"):
        weights["indexer.k_norm.bias"] = torch.randn(128, device=device).mul(0.5).to(dtype)
    return weights


def quantized(weights, names=None):
    """A block-fp8 checkpoint, and the float32 weights that it stands for. Neighbouring scales are far apart."""
    stored, real = dict(weights), {name: weight.float() for name, weight in weights.items()}
    for name in names or [name for name, weight in weights.items() if weight.dim() == 2]:
        (rows, columns), device = real[name].shape, real[name].device
        row, column = torch.arange(rows, device=device)[:, None] // 128, torch.arange(columns, device=device) // 128
        blocks = torch.rand(-(-rows // 128), -(-columns // 128), device=device) + 1
        blocks[::2] *= 4
        blocks[:, ::2] *= 8
        blocks *= real[name].abs().max() / 448
        stored[name] = (real[name] / blocks[row, column]).to(torch.float8_e4m3fn)
        stored[f"{name}_scale_inv"], real[name] = blocks, stored[name].float() * blocks[row, column]
    return stored, real
