"""The public functions of an emitted package: undoing tokens, torch.compile, empty calls and bad arguments."""

import pytest
import torch

from autotune.runtime.ops.sparse_gqa import OP
from autotune.runtime.selection import NotTunedError
from tests.cache.cases import ints
from tests.gqa.cases import PROBLEM
from tests.plans import call_of
from tests.sparse.test_functions import DEVICES, zeros

pytestmark = pytest.mark.filterwarnings("ignore:.* is not tuned for")


def step(kernels, qkv, caches, indices, seq_lens, scales):
    """`qkv` is packed, with six query heads and two of K and V each."""
    named = {"k_scale": scales[0], "v_scale": scales[1]}
    kernels.append_kv_int8(qkv[:, :, 6:8], qkv[:, :, 8:], caches[0], caches[1], seq_lens, **named)
    q = qkv[:, :, :6]
    return kernels.sparse_gqa(q, caches[0], caches[1], indices, softmax_scale=0.1, seq_lens=seq_lens, **named)


def arguments(device, tokens, length):
    return {
        "qkv": torch.randn(1, tokens, 10, 64, device=device).bfloat16(),
        "caches": zeros(2, 1, 2, 9, 64, dtype=torch.int8, device=device),
        "indices": torch.arange(9, dtype=torch.int32, device=device).repeat(1, tokens, 1),
        "seq_lens": ints(device, length),
        "scales": torch.full((2, 2, 64), 0.03, device=device),
    }


@pytest.mark.parametrize("device", DEVICES)
def test_lowering_the_length_undoes_speculative_tokens(kernels, device):
    guessed, last = arguments(device, 6, 6), arguments(device, 1, 4)
    accepted = arguments(device, 3, 3) | {"qkv": guessed["qkv"][:, :3]}
    for earlier in (guessed, accepted):
        step(kernels, **earlier)

    undone, straight = (step(kernels, **last | {"caches": earlier["caches"]}) for earlier in (guessed, accepted))

    assert all(map(torch.equal, undone, straight)) and not torch.equal(guessed["caches"], accepted["caches"])


@pytest.mark.parametrize("device", DEVICES)
def test_a_step_traces_as_one_graph(kernels, device):
    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    for tokens in (2, 5):
        given = arguments(device, tokens, 7)
        eager = given | {"caches": given["caches"].clone()}

        assert all(map(torch.equal, compiled(kernels, **given), step(kernels, **eager)))
        assert given["caches"].any() and torch.equal(given["caches"], eager["caches"])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("batch", "tokens", "capacity", "k"), [(0, 2, 4, 3), (2, 0, 4, 3), (2, 2, 0, 3), (2, 2, 4, 0)])
def test_calls_with_no_row_or_no_key(kernels, device, batch, tokens, capacity, k):
    qkv = torch.ones(batch, tokens, 10, 64, dtype=torch.float16, device=device)
    caches = zeros(2, batch, 2, capacity, 64, dtype=torch.int8, device=device)
    indices = zeros(batch, tokens, k, dtype=torch.int32, device=device)

    out, lse = step(
        kernels, qkv, caches, indices, ints(device, *[min(2, capacity)] * batch), torch.ones(2, 2, 64, device=device)
    )

    assert out.shape == (batch, tokens, 6, 64) and not out.any() and lse.isneginf().all()


@pytest.mark.parametrize("kv_dtype", ["bf16", "int8"])
def test_the_timed_call_is_the_one_that_the_search_assumes(kv_dtype):
    shape = {"heads": 6, "kv_heads": 2, "batch": 2, "q_len": 3, "head_dim": 64, "k": 11, "dtype": "bf16"}
    shape["kv_dtype"] = kv_dtype
    tensors = {
        "k_scale": None,
        "v_scale": None,
        **PROBLEM.timing_inputs(shape, "cpu", 0),
        **PROBLEM.outputs(shape, "cpu"),
    }

    assert call_of(OP.name, **tensors) == OP.dense_call(**shape)
    narrow = {name: x[..., :48] for name, x in tensors.items() if torch.is_tensor(x) and x.shape[-1] == 64}
    with pytest.raises(NotTunedError, match=r"head_dim=256 and head_dim=128 and head_dim=64, but .* head_dim=48"):
        call_of(OP.name, **tensors | narrow)


Q, CACHES, ONES = zeros(1, 3, 4, 8, dtype=torch.float16), zeros(2, 1, 2, 5, 8, dtype=torch.int8), torch.ones(2, 8)
SHARED = {"k_cache": CACHES[0], "v_cache": CACHES[1], "seq_lens": ints("cpu", 4), "k_scale": ONES, "v_scale": ONES}
GOOD = {
    "sparse_gqa": SHARED | {"q": Q, "indices": zeros(1, 3, 2, dtype=torch.int32), "softmax_scale": 1.0},
    "append_kv_int8": SHARED | {"k": Q[:, :, :2], "v": Q[:, :, 2:]},
}
BAD_FOR_BOTH = [
    ({"k_scale": None}, "k_scale"),
    ({"v_scale": None}, "v_scale"),
    ({"k_scale": ONES.flatten()}, r"k_scale must have 2 dimensions, \[2, 8\]"),
    ({"v_scale": ONES[:1]}, r"v_scale must be \[2, 8\]"),
    ({"k_scale": 0.5}, "k_scale must be a torch.Tensor"),
    ({"v_scale": ONES.half()}, "v_scale must be torch.float32"),
    ({"k_scale": 0 * ONES}, "k_scale must be positive and finite"),
    ({"v_scale": ONES / 0}, "v_scale must be positive and finite"),
    ({"k_cache": CACHES[0].byte()}, "k_cache must be .*torch.int8"),
    ({"v_cache": CACHES[1].half()}, "v_cache must be torch.int8"),
    ({"v_cache": CACHES[1, :, :, :4]}, r"v_cache must be \[1, 2, 5, 8\]"),
    ({"seq_lens": torch.tensor([4])}, "seq_lens must be torch.int32"),
    ({"seq_lens": ints("cpu", 4, 4)}, r"seq_lens must be \[1\]"),
]


@pytest.mark.parametrize(
    ("op", "change", "message"),
    [
        *((op, *bad) for op in GOOD for bad in BAD_FOR_BOTH),
        ("sparse_gqa", {"k_cache": CACHES[0].half(), "v_cache": CACHES[1].half()}, "k_scale is only for 8-bit codes"),
        ("sparse_gqa", {"k_cache": CACHES[0].bfloat16()}, "k_cache must be torch.float16 or torch.int8"),
        ("sparse_gqa", {"q": Q[:, :, :3]}, "the 2 KV heads of k_cache must divide the 3 heads of q"),
        ("sparse_gqa", {"q": Q[0]}, "q must have 4 dimensions"),
        ("sparse_gqa", {"q": Q.float()}, "q must be torch.bfloat16 or"),
        ("sparse_gqa", {"indices": zeros(3, 2, dtype=torch.int32)}, r"indices must have 3 dimensions, \[1, 3, k\]"),
        ("sparse_gqa", {"softmax_scale": -1.0}, "softmax_scale must be positive"),
        ("sparse_gqa", {"lse": zeros(1, 4, 3)}, r"lse must be \[1, 3, 4\]"),
        ("sparse_gqa", {"out": Q}, "out shares memory with q"),
        ("append_kv_int8", {"v": Q}, r"v must be \[1, 3, 2, 8\]"),
        ("append_kv_int8", {"k": Q, "v": Q}, r"k_cache must be \[1, 4, capacity, 8\]"),
        ("append_kv_int8", {"v_cache": CACHES[0]}, "v_cache shares memory with k_cache"),
        ("append_kv_int8", {"k_cache": CACHES[0, :, :1].expand(1, 2, 5, 8)}, "the rows of k_cache overlap"),
    ],
)
def test_a_bad_argument_is_named(kernels, op, change, message):
    function = getattr(kernels, op)
    function(**GOOD[op])

    with pytest.raises((TypeError, ValueError), match=message):
        function(**GOOD[op] | change)
