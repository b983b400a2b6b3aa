"""The layer against float32, over random steps with junk in padding. It runs on a GPU where there is one."""

import torch
from torch.nn.functional import rms_norm

from tests.layer.models import checkpoint, config_of
from tests.layer.serving import E4M3_ERROR, FP16_ERROR, Server, error, requests_for
from tests.layer.sparse_serving import SparseServer
from tests.properties.drawing import DEVICE, attend, causal_counts

PLAIN_ROPE = {"rope_theta": 1e4, "rope_scaling": None}
# On a GPU these are sizes that have fused rows.
SIZES = {"hidden_size": 7168, "num_attention_heads": 16, "q_lora_rank": 1536} if DEVICE == "cuda" else {}


def in_float32(weights, x, seen):
    """DeepSeek-V3's attention over one whole sequence, in which token t attends where seen[t] says."""

    def project(rows, name):
        return rows @ weights[f"{name}.weight"].float().T

    def normed(rows, name):
        return rms_norm(rows, rows.shape[-1:], weights[f"{name}.weight"].float(), 1e-6)

    def turned(rows):
        angles = torch.arange(len(x), device=DEVICE)[:, None, None] * 1e4 ** -(torch.arange(32, device=DEVICE) / 32)
        pairs = torch.view_as_complex(rows.unflatten(-1, (32, 2)).contiguous())
        return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(-2)

    q = project(normed(project(x.float(), "q_a_proj"), "q_a_layernorm"), "q_b_proj").unflatten(1, (-1, 192))
    latent, k_rope = project(x.float(), "kv_a_proj_with_mqa").split([512, 64], 1)
    k_nope, values = project(normed(latent, "kv_a_layernorm"), "kv_b_proj").unflatten(1, (-1, 256)).chunk(2, 2)
    keys = torch.cat([k_nope, turned(k_rope[:, None]).expand(-1, q.shape[1], -1)], 2)
    out, _, _ = attend(torch.cat([q[..., :128], turned(q[..., 128:])], 2) * 192**-0.5, keys, values, seen)
    return project(out.flatten(1), "o_proj")


def served(kernels, draw, config, server_type, is_narrow):
    """Prefills in pieces beside idle requests, speculative tokens, and decode steps."""
    batch, weights = draw.choice([1, 2, 5]), checkpoint(config, draw.dtype, DEVICE)
    steps = [[draw.length(most) for _ in range(batch)] for most in (130, 70, 3, 1)] + [[1] * batch]
    requests, layer = requests_for(config, steps, draw.dtype, DEVICE), kernels.MLALayer.from_state_dict(config, weights)
    narrow = is_narrow if layer.sparse else torch.float8_e4m3fn if is_narrow else None
    server, outputs = server_type(requests, narrow, draw.choice([1, 5, 16, 64])), []
    for counts in steps:
        lengths = [done + count for done, count in zip(server.done, counts, strict=True)]
        options = {
            "max_seqlen_q": max(*counts, 1) + draw.choice([0, 0, 3]),
            "max_seq_len": draw.choice([None, max(*lengths, 1)]),
            "max_total_len": draw.choice([None, max(sum(lengths), 1)]),
            "form": None if layer.sparse else draw.choice([None, None, "absorbed", "expanded"]),
            "chunk_size": draw.choice([None, 50]),
        }
        if not layer.sparse and (decode_len := draw.choice([None, 0, 1, 2, 20])) is not None:
            prefills = sum(length for length, count in zip(lengths, counts, strict=True) if count > decode_len)
            options |= {"decode_seqlen_q": decode_len, "max_prefill_total": draw.choice([None, prefills])}
        outputs.append(server.step(layer, counts, draw.choice([0, 0, 2]), draw.choice([0, 3]), **options))
    return weights, server, [torch.cat(parts) for parts in zip(*outputs, strict=True)]


def assert_matches(draw, found, wanted, is_narrow):
    roundings = FP16_ERROR * torch.finfo(draw.dtype).eps / torch.finfo(torch.float16).eps
    assert error(found, wanted) < (E4M3_ERROR if is_narrow else roundings)


def test_the_dense_layer(kernels, draw):
    config, is_narrow = config_of("deepseek-v3", **PLAIN_ROPE, **SIZES), draw.random() < 0.3
    weights, server, outputs = served(kernels, draw, config, Server, is_narrow)
    for x, out in zip(server.requests, outputs, strict=True):
        assert_matches(draw, out, in_float32(weights, x, causal_counts(len(x), len(x))), is_narrow)


def test_the_sparse_layer_given_its_picks(kernels, draw):
    topk, is_narrow = draw.choice([7, 128]), draw.random() < 0.3
    config = config_of("deepseek-v3.2", **PLAIN_ROPE, **SIZES, index_topk=topk, index_n_heads=draw.choice([3, 32]))
    weights, server, outputs = served(kernels, draw, config, SparseServer, is_narrow)
    for x, picks, out in zip(server.requests, server.picks, outputs, strict=True):
        assert not picks.triu(1).any() and picks.sum(1).tolist() == [min(t + 1, topk) for t in range(len(x))]
        assert_matches(draw, out, in_float32(weights, x, picks.to(DEVICE)), is_narrow)
