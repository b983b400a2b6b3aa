"""The public functions of an emitted package: chunks merged in place, empty calls and their own errors."""

import pytest
import torch

from autotune.runtime.selection import NotTunedError
from tests.ops.mla_prefill.cases import offsets
from tests.plans import call_of
from tests.tensors import DEVICES, E4M3, zeros


def arguments(device="cpu", queries=(5, 2), keys=(9, 4), dtype=torch.bfloat16):
    q, k, v = (torch.randn(sum(rows), 3, width) for rows, width in ((queries, 192), (keys, 192), (keys, 128)))
    tensors = {"q": q.to(dtype), "k": k.to(dtype), "v": v.to(dtype)}
    tensors |= {"cu_seqlens_q": offsets(queries), "cu_seqlens_k": offsets(keys)}
    return {name: tensor.to(device) for name, tensor in tensors.items()} | {"max_seqlen_q": 5, "softmax_scale": 0.1}


def in_two_chunks(kernels, q, k, v, new, old, **options):
    """For one sequence, whose last keys are its new tokens'."""
    rope, start = k[:, 0, 128:], len(k) - len(q)
    out, lse = kernels.mla_prefill(q, (k[start:, :, :128], rope[start:]), v[start:], new, new, **options)
    earlier = kernels.mla_prefill(q, (k[:, :, :128], rope), v, new, old, causal=False, **options)
    return kernels.merge_states(out, lse, *earlier, out=out, lse=lse)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, E4M3])
def test_chunks_that_are_merged_in_place_give_the_whole_even_in_a_compiled_graph(kernels, device, dtype):
    torch.compiler.reset()
    scales = {"q_scale": 0.5, "k_scale": torch.tensor(2.0, device=device), "v_scale": 0.25} if dtype == E4M3 else {}
    q, k, v, cu_q, cu_k, *_ = arguments(device, [5], [75], dtype).values()
    options, given = {"max_seqlen_q": 5, "softmax_scale": 0.1, **scales}, (q, k, v, cu_q, offsets([70]).to(device))

    merged = in_two_chunks(kernels, *given, **options)

    whole = kernels.mla_prefill(q, (k[:, :, :128], k[:, 0, 128:]), v, cu_q, cu_k, **options)
    torch.testing.assert_close(merged[0], whole[0], rtol=2**-6, atol=2**-7)
    torch.testing.assert_close(merged[1], whole[1])
    compiled = torch.compile(in_two_chunks, fullgraph=True, backend="aot_eager")
    assert all(map(torch.equal, compiled(kernels, *given, **options), merged))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("queries", "keys"), [((), ()), ((0, 0), (3, 1)), ((2, 1), (0, 0))])
def test_calls_with_no_row_or_no_key(kernels, device, queries, keys):
    out, lse = kernels.mla_prefill(**arguments(device, queries, keys))

    assert out.shape == (sum(queries), 3, 128) and not out.any() and lse.isneginf().all()
    assert not kernels.merge_states(out, lse, out, lse)[0].any()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"k": [zeros(13, 3, 128)]}, TypeError, "k must be a torch.Tensor, or a pair"),
        ({"k": (zeros(13, 3, 192), zeros(13, 64))}, ValueError, r"k\[0\] must be \[keys, 3, 128\]"),
        ({"k": (zeros(13, 3, 128), zeros(13, 3, 64))}, ValueError, r"k\[1\] must be \[13, 1, 64\]"),
        ({"v": zeros(13, 3, 128, dtype=E4M3)}, TypeError, "v must be torch.bfloat16"),
        ({"cu_seqlens_q": offsets([])[:0]}, ValueError, "cu_seqlens_q is empty"),
        ({"cu_seqlens_k": offsets([9, 5])}, ValueError, "cu_seqlens_k that fall"),
        ({"cu_seqlens_q": offsets([5, -1])}, ValueError, "cu_seqlens_q that fall"),
    ],
)
def test_a_bad_argument_of_mla_prefill_is_named(kernels, changes, error, message):
    with pytest.raises(error, match=message):
        kernels.mla_prefill(**arguments() | changes)


def test_other_head_sizes_have_a_reference_and_no_kernel(kernels):
    q, cu = torch.ones(2, 1, 96, dtype=torch.float16), offsets([2])
    given = {"q": q, "k": q, "v": 3 * q[..., :8], "cu_seqlens_q": cu, "cu_seqlens_k": cu}
    given |= {"max_seqlen_q": 2, "softmax_scale": 1.0}

    assert kernels.mla_prefill(**given)[0].eq(3).all()
    with pytest.raises(NotTunedError, match=r"head_dim=192,v_head_dim=128 and .* but .* head_dim=96,v_head_dim=8"):
        call_of("mla_prefill", **given)
