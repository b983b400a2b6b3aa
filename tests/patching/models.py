"""Small whole models: a patched one beside a stock one in float32, with the same weights."""

import contextlib
import copy

import pytest
import torch

import autotune
from tests.layer.models import FP8, checkpoint, config_of, quantized
from tests.layer.serving import FP16_ERROR, error
from tests.layer.sparse_serving import sparse_config
from tests.patching.picks import Picks

transformers = pytest.importorskip("transformers")

FAMILIES = {"deepseek-v2-lite": "DeepseekV2", "deepseek-v3": "DeepseekV3", "glm-4.7-flash": "Glm4MoeLite"}
SPARSE_FAMILIES = {"deepseek-v3.2": "DeepseekV32", "glm-5": "GlmMoeDsa"}
# An indexer that no other layer reads, one that two read, and one after those.
SHARING = {"num_hidden_layers": 5, "first_k_dense_replace": 4, "index_topk_pattern": "FFSSF"}
LAYERS, VOCABULARY = 2, 96
# The second layer has experts. All of them serve each token, so that no rounding changes a route.
REST = {
    "num_hidden_layers": LAYERS, "vocab_size": VOCABULARY, "intermediate_size": 64, "moe_intermediate_size": 32,
    "first_k_dense_replace": 1, "n_routed_experts": 2, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1,
    "num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": None, "eos_token_id": None,
    "max_position_embeddings": 163840,
}  # fmt: skip
CACHE = (
    "cache" if "cache" in transformers.modeling_outputs.CausalLMOutputWithPast.__annotations__ else "past_key_values"
)
ALL_OUTPUTS = {"return_dict_in_generate": True, "output_logits": True}


def stock_model(name="deepseek-v3", **changes):
    """In float32, with weights that fp16 holds exactly. Attention outweighs the rest, so that its faults show."""
    changes = REST | (SHARING if name == "glm-5" else {}) | changes
    given = (sparse_config if name in SPARSE_FAMILIES else config_of)(name, **changes)
    known = {key: value for key, value in copy.deepcopy(given).items() if value is not None or "_token_id" in key}
    config_class = getattr(transformers, f"{(FAMILIES | SPARSE_FAMILIES)[name]}Config")
    config = config_class(**known | {"q_lora_rank": given["q_lora_rank"]})
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    torch.nn.init.normal_(model.model.embed_tokens.weight)
    for block in model.model.layers:
        block.self_attn.load_state_dict(checkpoint(given), strict=False)
    for parameter in model.parameters():
        parameter.data = parameter.data.half().float()
    return model


def fp8_model(stock, names=None):
    """Its copy in fp16, with those weights of attention in block fp8, or with all."""
    from transformers.integrations.finegrained_fp8 import FP8Linear

    model = copy.deepcopy(stock).half()
    model.config.quantization_config = transformers.FineGrainedFP8Config(weight_block_size=FP8["weight_block_size"])
    for block in model.model.layers:
        stored = quantized(block.self_attn.state_dict(), names)[0]
        for name, linear in list(block.self_attn.named_modules()):
            if f"{name}.weight_scale_inv" in stored:
                block.self_attn.set_submodule(name, FP8Linear(linear.in_features, linear.out_features, (128, 128)))
        block.self_attn.load_state_dict(stored)
    return model


def pair_of(kernels, name="deepseek-v3", device="cpu", **changes):
    stock = stock_model(name, **changes).to(device)
    model = copy.deepcopy(stock).half()
    if name in SPARSE_FAMILIES:
        stock.picks = Picks(stock.config, device)
        kernels = stock.picks.recording(kernels)
    return autotune.patch_transformers(model, kernels), stock


def prompts(*lengths, device="cpu"):
    """Padded on the left."""
    mask = torch.arange(max(lengths)).flip(0) < torch.tensor(lengths)[:, None]
    return (torch.randint(1, VOCABULARY, mask.shape) * mask).to(device), mask.long().to(device)


def extended(mask, columns):
    return torch.nn.functional.pad(mask, (0, columns - mask.shape[1]), value=1)


def positions_of(mask):
    return (mask.cumsum(1) - 1).clamp(min=0)


@torch.no_grad()
def assert_logits(logits, stock, ids, mask):
    """They are those of the last columns, and must be what the stock model gives in one pass with no cache."""
    new = logits.shape[1]
    with stock.picks.followed_by(stock, mask) if hasattr(stock, "picks") else contextlib.nullcontext():
        theirs = stock(ids, attention_mask=mask, position_ids=positions_of(mask), use_cache=False).logits[:, -new:]
    real = mask[:, -new:].bool()
    assert logits.isfinite().all()
    assert error(logits[real], theirs[real]) < FP16_ERROR


def assert_generated(output, stock, mask):
    """Compares logits on our own tokens, since a near tie can send two right models down different paths."""
    ids = output.sequences[:, :-1]
    mask = extended(mask, ids.shape[1]).repeat_interleave(len(ids) // len(mask), 0)
    assert_logits(torch.stack(output.logits, 1), stock, ids, mask)


def assert_beams(ours, stock, ids, mask, cache):
    """For a sparse pair. It compares each step's logits on our own beams, which must have changed places."""
    logits, orders, reorder = [], [], cache.reorder_cache

    def reorder_both(order):
        orders.append(order.tolist())
        stock.picks.select(order)
        reorder(order)

    def compare(beams, scores):
        assert_logits(logits[-1], stock, beams, extended(mask, beams.shape[1]).repeat_interleave(2, 0))
        return scores

    cache.reorder_cache = reorder_both
    with ours.lm_head.register_forward_hook(lambda _, inputs, out: logits.append(out)):
        ours.generate(
            ids, attention_mask=mask, max_new_tokens=6, num_beams=2, logits_processor=[compare], **{CACHE: cache}
        )
    assert any(order != list(range(len(order))) for order in orders[1:-1])
