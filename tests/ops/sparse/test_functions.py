"""The public functions of an emitted package: the whole chain, empty calls and bad arguments."""

import pytest
import torch

from autotune.bench.peers import peers_for
from autotune.measure.gate import relative_error
from tests.tensors import DEVICES, E4M3, ints

LENGTH, KEPT, SCALE = 300, 128, 0.1


def sequence(device, tokens):
    """A layer's tensors for one sequence, of which the last `tokens` are new, and its empty caches."""
    sizes = {"keys": (LENGTH, 576), "index_k": (LENGTH, 128), "index_q": (tokens, 32, 128), "q": (tokens, 4, 576)}
    made = {name: torch.randn(size, device=device).bfloat16() for name, size in sizes.items()}
    table, position = ints(device, [3, 0, 5, 1, 2]), torch.arange(LENGTH, device=device)
    return made | {
        "weights": torch.randn(tokens, 32, device=device),
        "table": table,
        "slots": (table[0, position // 64] * 64 + position % 64).int(),
        "ends": position[-tokens:].int() + 1,
        "kv": torch.zeros(6, 64, 656, dtype=torch.uint8, device=device),
        "k_cache": torch.zeros(6, 64 * 132, dtype=torch.uint8, device=device),
    }


def chain(kernels, keys, index_k, index_q, q, weights, table, slots, ends, kv, k_cache):
    kernels.append_mla(keys[:, :512], keys[:, 512:], kv, slots)
    kernels.append_indexer_k(index_k, k_cache, slots, ue8m0=True)
    codes, q_scale = kernels.quantize_fp8(index_q, ue8m0=True)
    weights, starts = weights * q_scale[..., 0], torch.zeros_like(ends)
    paged = kernels.paged_indexer_logits(codes[None], k_cache, weights, table, ends[-1:])
    k, k_scale = kernels.quantize_fp8(index_k, ue8m0=True)
    packed = kernels.indexer_logits(codes, k, k_scale.view(-1), weights, starts, ends)
    indices = kernels.topk_indices(paged, ends, KEPT, block_table=table, seq_ids=starts)
    return paged, packed, indices, kernels.sparse_mla(q, kv, indices, softmax_scale=SCALE)[0]


@pytest.mark.parametrize("device", DEVICES)
def test_the_chain_is_near_the_unquantised_maths(kernels, device):
    torch.manual_seed(0)
    given = sequence(device, 3)

    paged, packed, indices, out = chain(kernels, **given)

    exact = (given["weights"][:, None] @ (given["index_q"].float() @ given["index_k"].float().T).relu())[:, 0]
    for t, end in enumerate(given["ends"].tolist()):
        torch.testing.assert_close(paged[t, :end], packed[t, :end])
        assert relative_error(paged[t, :end], exact[t, :end]) < 0.06
        best = paged[t, :end].topk(KEPT).indices.sort().values
        assert torch.equal(indices[t], given["slots"][best])
        keys = given["keys"][best].float()
        assert relative_error(out[t], (SCALE * given["q"][t].float() @ keys.T).softmax(-1) @ keys[:, :512]) < 0.1


@pytest.mark.gpu
@pytest.mark.parametrize("op", ["paged_indexer_logits", "sparse_mla"])
def test_deepgemm_and_flashmla_read_our_caches(kernels, op):
    if reason := (peer := peers_for(op)[0]).missing():
        pytest.skip(f"{peer.name}: {reason}")
    given = sequence("cuda", 1)
    paged, _, indices, out = chain(kernels, **given)
    codes, q_scale = kernels.quantize_fp8(given["index_q"][None], ue8m0=True)

    if op == "sparse_mla":
        theirs = peer.prepare(q=given["q"], kv=given["kv"], indices=indices, softmax_scale=SCALE)()
        assert relative_error(theirs, out.float()) < 0.006
    else:
        paging = {"block_table": given["table"], "seq_lens": given["ends"], "max_seq_len": 320}
        theirs = peer.prepare(q=codes, k_cache=given["k_cache"], weights=given["weights"] * q_scale[..., 0], **paging)()
        assert relative_error(theirs[:, :LENGTH], paged[:, :LENGTH]) < 0.002


def zeros(*shape, dtype=torch.float32, device="cpu"):
    return torch.zeros(shape, dtype=dtype, device=device)


@pytest.mark.parametrize("device", DEVICES)
def test_calls_with_no_row_or_no_key(kernels, device):
    for tokens, slots, k in [(0, 4, 3), (2, 0, 3), (2, 4, 0)]:
        q, kv = (zeros(*shape, 576, dtype=torch.float16, device=device) for shape in [(tokens, 5), (slots,)])
        ends = zeros(tokens, dtype=torch.int32, device=device)
        index_q, keys = (zeros(*shape, 128, dtype=E4M3, device=device) for shape in [(tokens, 5), (slots,)])
        weights, scales = zeros(tokens, 5, device=device), zeros(slots, device=device)

        indices = kernels.topk_indices(kernels.indexer_logits(index_q, keys, scales, weights, ends, ends), ends, k)
        out, lse = kernels.sparse_mla(q, kv, indices, softmax_scale=1.0)

        assert indices.tolist() == [[-1] * k] * tokens
        assert out.shape == (tokens, 5, 512) and not out.any() and lse.isneginf().all()


TWO = ints("cpu", 1, 1)
KV = zeros(8, 576, dtype=torch.bfloat16)
GOOD = {
    "indexer_logits": {
        "q": zeros(2, 3, 128, dtype=E4M3), "k": zeros(4, 128, dtype=E4M3), "k_scale": zeros(4), "weights": zeros(2, 3),
        "starts": TWO, "ends": TWO,
    },
    "paged_indexer_logits": {
        "q": zeros(2, 1, 3, 128, dtype=E4M3), "k_cache": zeros(2, 264, dtype=torch.uint8), "weights": zeros(2, 1, 3),
        "block_table": TWO[:, None], "seq_lens": TWO,
    },
    "topk_indices": {"logits": zeros(2, 4), "ends": TWO, "k": 2},
    "sparse_mla": {"q": KV[:6].view(2, 3, 576), "kv": KV, "indices": TWO[:, None], "softmax_scale": 1.0},
}  # fmt: skip


@pytest.mark.parametrize(
    ("op", "change", "message"),
    [
        ("indexer_logits", {"q": zeros(2, 0, 128, dtype=E4M3)}, "heads must be at least 1, but it is 0 in q"),
        ("paged_indexer_logits", {"k_cache": zeros(2, 256, dtype=torch.uint8)}, "132 bytes for each key"),
        ("paged_indexer_logits", {"weights": zeros(2, 4)}, r"weights must be \[2, 3\]"),
        ("paged_indexer_logits", {"max_seq_len": 2**40}, "max_seq_len asks for"),
        ("paged_indexer_logits", {"block_table": 2 * TWO[:, None]}, "block_table names page 2"),
        ("topk_indices", {"page_size": 0}, "page_size must be from 1"),
        ("topk_indices", {"seq_ids": TWO}, "Pass block_table too"),
        ("topk_indices", {"block_table": TWO[None]}, "Pass seq_ids"),
        ("sparse_mla", {"kv": zeros(8, 576, dtype=E4M3)}, "kv is 576 wide, in e4m3 .* or 656 wide"),
        ("sparse_mla", {"kv": KV.half()}, "kv must be torch.bfloat16"),
    ],
)
def test_a_bad_argument_is_named(kernels, op, change, message):
    getattr(kernels, op)(**GOOD[op])

    with pytest.raises((TypeError, ValueError), match=message):
        getattr(kernels, op)(**GOOD[op] | change)
