"""The reference chain, before any quantising, against the sparse attention layers of transformers."""

import pytest
import torch

from autotune.runtime.reference.indexer import float_logits
from autotune.runtime.reference.sparse import pieces
from tests.ops.mla_decode.test_transformers import rotated

transformers = pytest.importorskip("transformers")

HEADS, LENGTH, KEPT = 4, 90, 16


def rotated_by_halves(x, angles):
    return rotated(torch.stack(x.chunk(2, -1), -1).flatten(-2), angles)


@pytest.mark.parametrize(
    ("family", "package", "index_heads", "nope", "value", "turn"),
    [
        ("DeepseekV32", "deepseek_v32", 64, 128, 128, rotated_by_halves),
        ("GlmMoeDsa", "glm_moe_dsa", 32, 192, 256, rotated),
    ],
)
@torch.no_grad()
def test_a_layer_selects_the_same_tokens_and_gives_the_same_output(
    kernels, family, package, index_heads, nope, value, turn
):
    torch.manual_seed(0)
    modeling = pytest.importorskip(f"transformers.models.{package}.modeling_{package}")
    config = getattr(transformers, f"{family}Config")(
        hidden_size=96, q_lora_rank=48, num_attention_heads=HEADS, num_key_value_heads=HEADS, qk_nope_head_dim=nope,
        v_head_dim=value, index_n_heads=index_heads, index_topk=KEPT, attn_implementation="eager",
    )  # fmt: skip
    layer, rotary = getattr(modeling, f"{family}Attention")(config, 0), getattr(modeling, f"{family}RotaryEmbedding")
    for weight in layer.parameters():
        weight.normal_(*((1, 0.3) if weight.dim() == 1 else (0, weight.shape[1] ** -0.5)))
    hidden, positions, indexer, selections = torch.randn(LENGTH, 96), torch.arange(LENGTH), layer.indexer, []
    indexer.register_forward_hook(lambda _module, _inputs, chosen: selections.append(chosen[0]))
    embeddings, mask = rotary(config)(hidden, positions[None]), torch.full((1, 1, LENGTH, LENGTH), -torch.inf).triu(1)
    theirs = layer(hidden_states=hidden[None], position_embeddings=embeddings, attention_mask=mask)[0][0]

    angles, latent_q = positions[:, None] * rotary(config).inv_freq, layer.q_a_layernorm(layer.q_a_proj(hidden))
    index_q, index_k = indexer.wq_b(latent_q).view(LENGTH, index_heads, 128), indexer.k_norm(indexer.wk(hidden))
    index_q[..., :64], index_k[:, :64] = turn(index_q[..., :64], angles[:, None]), turn(index_k[:, :64], angles)
    weights = indexer.weights_proj(hidden) / (index_heads * 128) ** 0.5
    indices = kernels.topk_indices(float_logits(index_q, weights, index_k), positions.int() + 1, KEPT)
    for t, (own, chosen) in enumerate(zip(indices, selections[0], strict=True)):
        assert own[own >= 0].tolist() == sorted(chosen[chosen <= t].tolist())

    latent, k_rope = layer.kv_a_proj_with_mqa(hidden).split([512, 64], -1)
    keys = torch.cat([layer.kv_a_layernorm(latent), rotated(k_rope, angles)], -1)
    q_nope, q_rope = layer.q_b_proj(latent_q).view(LENGTH, HEADS, -1).split([nope, 64], -1)
    w_uk, w_uv = layer.kv_b_proj.weight.view(HEADS, -1, 512).split([nope, value], 1)
    q = torch.cat([torch.einsum("thp,hpc->thc", q_nope, w_uk), rotated(q_rope, angles[:, None])], -1)
    [piece] = pieces(q, keys, indices, layer.scaling)
    ours = layer.o_proj(torch.einsum("thc,hvc->thv", piece.out, w_uv).flatten(1))
    assert (ours - theirs).abs().max() < 1e-5 * theirs.abs().max()
