"""The selection against that of the qwen4_exp model of transformers."""

import pytest
import torch

from tests.ops.qsa.state import offsets
from tests.tensors import ints

transformers = pytest.importorskip("transformers")
modeling = pytest.importorskip("transformers.models.qwen4_exp.modeling_qwen4_exp")

BATCH, LENGTH, BUDGET = 2, 90, 16
WHOLE, UNEVEN = [[LENGTH] * BATCH], [[1, 37], [0, 2], [26, 0], [1, 1], [3, 49], [59, 1]]


@pytest.fixture(scope="module", params=[(4, 128, 4), (16, 256, 2)], ids=str)
def model(request):
    """Its arguments for our functions, and the mask that it selects. Each sequence has positions on three axes.

    It runs in float32, but rounds what we keep in fp16, and breaks its ties, which are arbitrary, as we do.
    """
    torch.manual_seed(0)
    (heads, width, ratio), turn = request.param, modeling.apply_rotary_pos_emb
    config = transformers.Qwen4ExpTextConfig(
        hidden_size=96, head_dim=256, indexer_n_heads=heads, indexer_kv_heads=1, indexer_head_dim=width,
        indexer_budget=BUDGET, indexer_compress_ratio=ratio,
        rope_parameters={"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    )  # fmt: skip
    indexer, hidden = modeling.Qwen4ExpTextQSAIndexer(config, 0).requires_grad_(False), torch.randn(BATCH, LENGTH, 96)
    for weight in indexer.parameters():
        weight.normal_(0, 0.3)
    indexer.index_qk_proj.register_forward_hook(lambda _module, _inputs, projected: projected.half().float())
    cos, sin = modeling.Qwen4ExpTextRotaryEmbedding(config)(hidden, torch.randint(3, (3, BATCH, LENGTH)).cumsum(2))

    def turn_and_round_keys(x, **tables):
        return turn(x, **tables).half().float() if x.dim() == 3 else turn(x, **tables)

    def stable_topk(scores, k, dim):
        return torch.return_types.topk([part[:k] for part in scores.sort(dim=dim, descending=True, stable=True)])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(modeling, "apply_rotary_pos_emb", turn_and_round_keys)
        patch.setattr(torch.Tensor, "topk", stable_topk)
        mask = indexer(hidden, (cos, sin), torch.ones(BATCH, 1, LENGTH, LENGTH, dtype=torch.bool).tril(), None)
    projected = indexer.index_qk_proj(hidden).half().unflatten(2, (heads + 1, width))
    weights = 1 + indexer.q_layernorm.weight, 1 + indexer.k_layernorm.weight
    return projected, weights, {"cos": cos[..., :32], "sin": sin[..., :32], "ratio": ratio}, mask[:, 0]


@pytest.mark.parametrize("pieces", [WHOLE, UNEVEN], ids=["whole", "uneven"])
def test_every_token_selects_what_the_model_does(kernels, model, pieces):
    projected, (q_weight, k_weight), options, mask = model
    sizes, lengths = (LENGTH // options["ratio"], options["ratio"] - 1), [0] * BATCH
    block_keys, ring = (projected.new_full((BATCH, size, projected.shape[3]), torch.nan) for size in sizes)
    for counts in pieces:
        spans = [slice(past, past + n) for past, n in zip(lengths, counts, strict=True)]
        packed, wanted = (torch.cat([whole[b, span] for b, span in enumerate(spans)]) for whole in (projected, mask))
        lengths = [span.stop for span in spans]
        packing = offsets("cpu", counts), ints("cpu", *lengths)

        kernels.qsa_compress(packed[:, -1], block_keys, ring, *packing, norm_weight=k_weight, **options)
        rows = kernels.qsa_select(packed[:, :-1], block_keys, *packing, norm_weight=q_weight, budget=BUDGET, **options)

        assert [row[row >= 0].tolist() for row in rows] == [row.nonzero()[:, 0].tolist() for row in wanted]
    assert lengths == [LENGTH] * BATCH
