"""Dense attention as docs/engine-calls.md calls it."""

import pytest
import torch

from autotune.ops.problem import problem
from autotune.runtime.reference.codes import E4M3
from tests.engines.snippets import H, among_layers, ints, laid
from tests.ops.mla_decode.known import KV_SCALE, counting
from tests.tensors import require_right, whole_numbers


def decode_case(lengths, kv_dtype, q_len, page_size):
    """A known answer, the engines' arguments that they share, and the table with page 0 in its unused entries."""
    form, bound = {"dtype": "bf16", "kv_dtype": kv_dtype}, 4096
    case = counting(lengths, form, "cpu", heads=H, q_len=q_len, page_size=page_size, bound=bound)
    given = case.inputs
    is_used = torch.arange(0, bound, page_size) < given["seq_lens"][:, None]
    kv_scale = torch.tensor(KV_SCALE) if kv_dtype == "fp8" else None
    shared = {"seq_lens": given["seq_lens"], "scale": given["softmax_scale"], "kv_scale": kv_scale}
    return case, shared, given["block_table"] * is_used


def query_parts(case):
    q_nope, q_rope = case.inputs["q"].flatten(0, 1).split([512, 64], 2)
    return q_nope.contiguous(), laid(q_rope, 192 * H, 192, 1)


def check(case, names):
    assert names["out"].dim() == 3 and names["lse"].dim() == 2
    case.check(names["out"].view(case.out.shape), names["lse"].view(case.lse.shape))


@pytest.mark.parametrize(
    ("page_size", "q_len", "kv_dtype", "joined"),
    [
        (64, 1, "bf16", False),
        (16, 2, "bf16", False),
        (32, 1, "fp8", True),
        (128, 3, "fp8", False),
        (48, 1, "bf16", True),
    ],
)
def test_decode_in_vllm(run, page_size, q_len, kv_dtype, joined):
    case, shared, table = decode_case([200, 65, 0, 0], kv_dtype, q_len, page_size)
    q, cache = case.inputs["q"].flatten(0, 1) if joined else query_parts(case), among_layers(case.inputs["kv_cache"])
    check(case, run("Decode in vLLM", q=q, kv_cache=cache, block_table=table, **shared))


@pytest.mark.parametrize(
    ("page_size", "q_len", "kv_dtype"), [(1, 1, "bf16"), (1, 2, "fp8"), (64, 2, "bf16"), (32, 1, "fp8")]
)
def test_decode_in_sglang(run, page_size, q_len, kv_dtype):
    case, shared, table = decode_case([200, 65, 1, 1], kv_dtype, q_len, page_size)
    (q_nope, q_rope), requests = query_parts(case), torch.tensor([5, 2, 7, 0])
    req_to_token = torch.zeros(8, 4096, dtype=torch.int32)
    req_to_token[requests] = (table[..., None] * page_size + torch.arange(page_size).int()).flatten(1)
    names = run(
        "Decode in SGLang", q_nope=laid(q_nope, 512, 512 * len(q_nope), 1), q_rope=q_rope, requests=requests,
        kv_cache=case.inputs["kv_cache"].view(-1, 1, 576), req_to_token=req_to_token, page_size=page_size,
        max_seq_len=200, **shared,
    )  # fmt: skip
    check(case, names)


@pytest.mark.parametrize("kv_scale", [None, torch.tensor(KV_SCALE)], ids=["bf16", "fp8"])
@pytest.mark.parametrize("page_size", [64, 1], ids=["vllm", "sglang"])
def test_writing_the_cache_and_gathering_a_chunk(run, page_size, kv_scale):
    rows, slots = whole_numbers(8, 576), torch.tensor([130, -1, 128, 129, 3, 1, 0, 2])
    cache = torch.zeros(192 // page_size, page_size, 576, dtype=torch.bfloat16 if kv_scale is None else torch.uint8)
    as_held = among_layers if page_size > 1 else torch.clone
    given = {"latent": rows[:, :512].contiguous(), "k_rope": laid(rows[:, 512:], 2112, 1), "slots": slots}

    cache = run("Writing the cache", **given, kv_cache=as_held(cache), kv_scale=kv_scale)["kv_cache"]

    expected = torch.zeros(192, 576).index_copy_(0, slots[slots >= 0], rows[slots >= 0].float())
    assert torch.equal(
        (cache if kv_scale is None else cache.view(E4M3).float() * kv_scale).flatten(0, 1).float(), expected
    )
    table = ints([128, 129, 130, 0], [0, 1, 2, 3]) // page_size
    chunk = {"cu_chunk": ints(0, 2, 6), "starts": ints(1, 0), "workspace": torch.ones_like(rows[:6])}
    names = run("Gathering a chunk", kv_cache=as_held(cache), block_table=table, kv_scale=kv_scale, **chunk)
    assert torch.equal(names["workspace"], rows[[3, 0, 6, 5, 7, 4]])


def test_prefill_in_vllm(run):
    """The first request has 40 new tokens after 90 cached ones, and the second 30 with no context."""
    q, k, v = (torch.randn(rows, H, width).bfloat16() for rows, width in ((70, 192), (160, 192), (160, 128)))
    v, offsets = laid(v, 256 * H, 256, 1), ints(0, 40, 70)
    chunks = [(k[:64], v[:64], ints(0, 64, 64)), (k[64:90], v[64:90], ints(0, 26, 26))]
    buffers = {"out": torch.zeros_like(q[..., :128]), "lse": torch.zeros(H, 70), "part_lse": torch.zeros(H, 70)}

    names = run(
        "Prefill in vLLM",
        q=q,
        k=k[90:],
        v=v[90:],
        cu_seqlens=offsets,
        chunks=chunks,
        max_seqlen_q=40,
        scale=0.1,
        **buffers,
    )

    whole = {"q": q, "k": k, "v": v, "cu_seqlens_q": offsets, "cu_seqlens_k": ints(0, 130, 160), "softmax_scale": 0.1}
    require_right({"out": names["out"], "lse": names["lse"].T}, problem("mla_prefill").expected(whole))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("q", lambda q: q.to(E4M3)),
        ("block_table", torch.Tensor.long),
        ("kv_cache", lambda cache: cache[..., :512].contiguous()),
        ("kv_cache", lambda cache: cache[..., :320].contiguous()),
    ],
)
def test_what_does_not_fit_is_refused(run, name, change):
    case, shared, table = decode_case([3], "fp8", 1, 64)
    given = {"q": case.inputs["q"][0], "kv_cache": case.inputs["kv_cache"], "block_table": table, **shared}
    with pytest.raises((TypeError, ValueError), match=f"^{name} "):
        run("Decode in vLLM", **given | {name: change(given[name])})
