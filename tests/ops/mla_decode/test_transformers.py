"""The reference, in the absorbed form, against the attention modules of transformers, which expand every key."""

import pytest
import torch

from autotune.runtime.reference.decode import pieces
from tests.ops.mla_decode.known import paged

transformers = pytest.importorskip("transformers")

HEADS, LENGTH, NEW_TOKENS = 4, 150, 3


def attention_module(family, package, nope, value):
    modeling = pytest.importorskip(f"transformers.models.{package}.modeling_{package}")
    config = getattr(transformers, f"{family}Config")(
        hidden_size=64, q_lora_rank=48, num_attention_heads=HEADS, num_key_value_heads=HEADS,
        kv_lora_rank=512, qk_rope_head_dim=64, qk_nope_head_dim=nope, v_head_dim=value,
    )  # fmt: skip
    config._attn_implementation = "eager"
    module = getattr(modeling, f"{family}Attention")(config, layer_idx=0)
    for weight in module.parameters():
        weight.normal_(*((1.5, 0.3) if weight.dim() == 1 else (0, weight.shape[1] ** -0.5)))
    return module, getattr(modeling, f"{family}RotaryEmbedding")(config)


def rotated(x, angles):
    pairs = torch.view_as_complex(x.unflatten(-1, (32, 2)).contiguous())
    return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(-2)


@pytest.mark.parametrize(
    ("family", "package", "nope", "value"),
    [("DeepseekV3", "deepseek_v3", 128, 128), ("Glm4MoeLite", "glm4_moe_lite", 192, 256)],
)
@torch.no_grad()
def test_the_last_tokens_of_a_layer_match(mla_decode, family, package, nope, value):
    torch.manual_seed(0)
    module, rotary = attention_module(family, package, nope, value)
    hidden, positions = torch.randn(1, LENGTH, 64), torch.arange(3000, 3000 + LENGTH)
    mask = torch.full((1, 1, LENGTH, LENGTH), -torch.inf).triu(1)
    theirs = module(hidden_states=hidden, position_embeddings=rotary(hidden, positions[None]), attention_mask=mask)[0]

    angles = positions[:, None] * rotary.inv_freq
    latent, k_rope = module.kv_a_proj_with_mqa(hidden[0]).split([512, 64], -1)
    keys = torch.cat([module.kv_a_layernorm(latent), rotated(k_rope, angles)], -1)
    q = module.q_b_proj(module.q_a_layernorm(module.q_a_proj(hidden[0]))).view(LENGTH, HEADS, nope + 64)
    w_uk, w_uv = module.kv_b_proj.weight.view(HEADS, nope + value, 512).split([nope, value], 1)
    absorbed = torch.einsum("thp,hpc->thc", q[..., :nope], w_uk)
    q = torch.cat([absorbed, rotated(q[..., nope:], angles[:, None])], -1)[None, -NEW_TOKENS:]

    def error(attended):
        heads = torch.einsum("thc,hvc->thv", attended.view(NEW_TOKENS, HEADS, 512).float(), w_uv)
        return float((module.o_proj(heads.flatten(1)) - theirs[0, -NEW_TOKENS:]).abs().max() / theirs.abs().max())

    cache, table, lengths = paged(keys, torch.tensor([LENGTH]), 48, 200, "fp32").values()
    [piece] = pieces(q, cache, table, lengths, module.scaling, 1.0, causal=True)
    assert error(piece.out) < 1e-5
    assert error(mla_decode(q.half(), cache.half(), table, lengths, softmax_scale=module.scaling)[0]) < 2e-3
