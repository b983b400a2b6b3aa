"""The public functions of an emitted package: undoing tokens, empty calls and bad arguments."""

import pytest
import torch

from autotune.runtime.selection import NotTunedError
from tests.plans import call_of
from tests.tensors import DEVICES, ints, zeros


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
@pytest.mark.parametrize(("batch", "tokens", "capacity", "k"), [(0, 2, 4, 3), (2, 0, 4, 3), (2, 2, 0, 3), (2, 2, 4, 0)])
def test_calls_with_no_row_or_no_key(kernels, device, batch, tokens, capacity, k):
    qkv = torch.ones(batch, tokens, 10, 64, dtype=torch.float16, device=device)
    caches = zeros(2, batch, 2, capacity, 64, dtype=torch.int8, device=device)
    indices = zeros(batch, tokens, k, dtype=torch.int32, device=device)

    out, lse = step(
        kernels, qkv, caches, indices, ints(device, *[min(2, capacity)] * batch), torch.ones(2, 2, 64, device=device)
    )

    assert out.shape == (batch, tokens, 6, 64) and not out.any() and lse.isneginf().all()


def test_another_head_size_has_no_kernel():
    with pytest.raises(NotTunedError, match=r"head_dim=256 and head_dim=128 and head_dim=64, but .* head_dim=8"):
        call_of("sparse_gqa", **GOOD["sparse_gqa"])


Q, CACHES, ONES = zeros(1, 3, 4, 8, dtype=torch.float16), zeros(2, 1, 2, 5, 8, dtype=torch.int8), torch.ones(2, 8)
SHARED = {"k_cache": CACHES[0], "v_cache": CACHES[1], "seq_lens": ints("cpu", 4), "k_scale": ONES, "v_scale": ONES}
GOOD = {
    "sparse_gqa": SHARED | {"q": Q, "indices": zeros(1, 3, 2, dtype=torch.int32), "softmax_scale": 1.0},
    "append_kv_int8": SHARED | {"k": Q[:, :, :2], "v": Q[:, :, 2:]},
}
BAD_FOR_BOTH = [
    ({"k_scale": 0 * ONES}, "k_scale must be positive and finite"),
    ({"v_scale": ONES / 0}, "v_scale must be positive and finite"),
    ({"k_cache": CACHES[0].byte()}, "k_cache must be .*torch.int8"),
    ({"v_cache": CACHES[1].half()}, "v_cache must be torch.int8"),
]


@pytest.mark.parametrize(
    ("op", "change", "message"),
    [
        *((op, *bad) for op in GOOD for bad in BAD_FOR_BOTH),
        ("sparse_gqa", {"k_cache": CACHES[0].bfloat16()}, "k_cache must be torch.float16 or torch.int8"),
        ("sparse_gqa", {"q": Q[:, :, :3]}, "the 2 KV heads of k_cache must divide the 3 heads of q"),
    ],
)
def test_a_bad_argument_is_named(kernels, op, change, message):
    function = getattr(kernels, op)
    function(**GOOD[op])

    with pytest.raises((TypeError, ValueError), match=message):
        function(**GOOD[op] | change)
