"""The public functions of an emitted package: chunks, torch.compile, graphs, empty calls and bad arguments."""

import pytest
import torch

from autotune.runtime.selection import NotTunedError
from tests.plans import call_of
from tests.prefill.cases import offsets
from tests.sparse.test_functions import DEVICES

pytestmark = pytest.mark.filterwarnings("ignore:.* is not tuned for")

E4M3 = torch.float8_e4m3fn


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
def test_merged_chunks_give_the_whole_and_trace_as_one_graph(kernels, device, dtype):
    torch.compiler.reset()
    compiled = torch.compile(in_two_chunks, fullgraph=True, backend="aot_eager")
    scales = {"q_scale": 0.5, "k_scale": torch.tensor(2.0, device=device), "v_scale": 0.25} if dtype == E4M3 else {}
    for new, old in [(5, 70), (3, 20)]:
        q, k, v, cu_q, cu_k, *_ = arguments(device, [new], [new + old], dtype).values()
        options, rest = {"max_seqlen_q": new, "softmax_scale": 0.1, **scales}, (cu_q, offsets([old]).to(device))

        merged = in_two_chunks(kernels, q, k, v, *rest, **options)

        whole = kernels.mla_prefill(q, (k[:, :, :128], k[:, 0, 128:]), v, cu_q, cu_k, **options)
        torch.testing.assert_close(merged[0], whole[0], rtol=2**-6, atol=2**-7)
        torch.testing.assert_close(merged[1], whole[1])
        assert all(map(torch.equal, compiled(kernels, q, k, v, *rest, **options), merged))


@pytest.mark.gpu
def test_a_graph_follows_lengths_that_change_in_place(kernels):
    given = arguments("cuda", (300, 20), (400, 20))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = kernels.mla_prefill(**given)
    given["cu_seqlens_q"][1], given["cu_seqlens_k"][1] = 1, 7

    graph.replay()

    assert all(map(torch.equal, captured, kernels.mla_prefill(**given)))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("queries", "keys"), [((), ()), ((0, 0), (3, 1)), ((2, 1), (0, 0))])
def test_calls_with_no_row_or_no_key(kernels, device, queries, keys):
    out, lse = kernels.mla_prefill(**arguments(device, queries, keys))

    assert out.shape == (sum(queries), 3, 128) and not out.any() and lse.isneginf().all()
    assert not kernels.merge_states(out, lse, out, lse)[0].any()


def wide(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": wide(7, 3, 192, dtype=torch.float32)}, TypeError, "q must be"),
        ({"k": wide(13, 1, 192)}, ValueError, r"k must be \[keys, 3, 192\]"),
        ({"k": [wide(13, 3, 128)]}, TypeError, "k must be a torch.Tensor, or a pair"),
        ({"k": (wide(13, 3, 192), wide(13, 64))}, ValueError, r"k\[0\] must be \[keys, 3, 128\]"),
        ({"k": (wide(13, 3, 128), wide(13, 3, 64))}, ValueError, r"k\[1\] must be \[13, 1, 64\]"),
        ({"v": wide(12, 3, 128)}, ValueError, r"v must be \[13, 3"),
        ({"v": wide(13, 3, 128, dtype=E4M3)}, TypeError, "v must be torch.bfloat16"),
        ({"cu_seqlens_q": torch.tensor([0, 5, 7])}, TypeError, "cu_seqlens_q must be torch.int32"),
        ({"cu_seqlens_q": offsets([])[:0]}, ValueError, "cu_seqlens_q is empty"),
        ({"cu_seqlens_k": offsets([13])}, ValueError, r"cu_seqlens_k must be \[3\]"),
        ({"cu_seqlens_k": offsets([9, 5])}, ValueError, "cu_seqlens_k that fall"),
        ({"cu_seqlens_q": offsets([5, -1])}, ValueError, "cu_seqlens_q that fall"),
        ({"max_seqlen_q": torch.tensor(5)}, TypeError, "max_seqlen_q must be an int"),
        ({"softmax_scale": 0.0}, ValueError, "softmax_scale must be positive"),
        ({"k_scale": 1.0}, ValueError, "k_scale is only for 8-bit codes"),
        (arguments(dtype=E4M3) | {"q_scale": 1.0, "k_scale": 1.0}, ValueError, "needs v_scale"),
        (
            arguments(dtype=E4M3) | dict.fromkeys(["q_scale", "k_scale", "v_scale"], torch.ones(3)),
            ValueError,
            "one number",
        ),
        ({"out": wide(7, 3, 192)}, ValueError, r"out must be \[7, 3, 128\]"),
    ],
)
def test_a_bad_argument_of_mla_prefill_is_named(kernels, changes, error, message):
    with pytest.raises(error, match=message):
        kernels.mla_prefill(**arguments() | changes)


def test_the_output_may_not_take_the_queries_place(kernels):
    given = arguments()
    with pytest.raises(ValueError, match="out shares memory with q"):
        kernels.mla_prefill(**given, out=given["q"][..., :128])


def test_other_head_sizes_have_a_reference_and_no_kernel(kernels):
    q, cu = torch.ones(2, 1, 96, dtype=torch.float16), offsets([2])
    given = {"q": q, "k": q, "v": 3 * q[..., :8], "cu_seqlens_q": cu, "cu_seqlens_k": cu}
    given |= {"max_seqlen_q": 2, "softmax_scale": 1.0}

    assert kernels.mla_prefill(**given)[0].eq(3).all()
    with pytest.raises(NotTunedError, match=r"head_dim=192,v_head_dim=128 and .* but .* head_dim=96,v_head_dim=8"):
        call_of("mla_prefill", **given)


def test_merge_states_refuses_mismatched_parts_and_partly_shared_outputs(kernels):
    rows, lse = wide(5, 2, 8), torch.zeros(4, 2)
    with pytest.raises(ValueError, match=r"lse_b must be \[4, 2\]"):
        kernels.merge_states(rows[:4], lse, rows[:4], lse.T)
    with pytest.raises(TypeError, match=r"out_b must be torch\.bfloat16"):
        kernels.merge_states(rows[:4], lse, rows[:4].half(), lse)
    kernels.merge_states(rows[:4], lse, wide(4, 2, 8), lse, out=rows[:4])
    with pytest.raises(ValueError, match="out shares memory with out_a"):
        kernels.merge_states(rows[:4], lse, wide(4, 2, 8), lse, out=rows[1:])
