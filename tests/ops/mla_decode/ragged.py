"""Ragged queries against an even CPU call for each sequence. Each case takes a package, a device and a dtype."""

import itertools

import torch

from autotune.runtime.reference.decode import decode
from tests.interpreter import Interpreted
from tests.ops.examples import agree, declaration, example
from tests.ops.far import FAR_BYTES, unreached
from tests.tensors import E4M3, ints, on, unbacked

# Among them are a sequence with no query, one with no key, and one with fewer keys than queries.
COUNTS, LENGTHS = (1, 7, 0, 2, 5, 3), (70, 40, 9, 0, 2, 3)
OWN = ("decode_groups", "mla_decode_ragged")


def ragged(dtype, heads=20, page_size=16, kv_dtype=None, counts=COUNTS, lengths=LENGTHS):
    """Two rows at each end belong to no sequence, and hold NaN."""
    width = -(-max(lengths) // page_size)
    q = torch.nn.functional.pad(torch.randn(sum(counts), heads, 576), (0, 0, 0, 0, 2, 2), value=torch.nan).to(dtype)
    return dict(
        q=q, kv_cache=torch.randn(len(counts) * width, page_size, 576).to(kv_dtype or dtype),
        block_table=torch.randperm(len(counts) * width).int().view(-1, width), seq_lens=ints("cpu", *lengths),
        cu_seqlens_q=ints("cpu", *itertools.accumulate(counts, initial=2)), softmax_scale=0.1,
        kv_scale=0.5 if kv_dtype else None,
    )  # fmt: skip


def one_by_one(given):
    """In float32, with 7 in the rows of no sequence."""
    q, table, lengths = (given[name] for name in ("q", "block_table", "seq_lens"))
    out, lse = torch.full((*q.shape[:2], 512), 7.0), torch.full(q.shape[:2], 7.0)
    numbers = given["softmax_scale"], given["kv_scale"] or 1.0, given.get("causal", True), 1 << 20
    for i, (first, end) in enumerate(itertools.pairwise(given["cu_seqlens_q"].tolist())):
        own, rows = q[None, first:end], (out[None, first:end], lse[None, first:end])
        decode(own, own, given["kv_cache"], table[i : i + 1], lengths[i : i + 1], None, *rows, *numbers)
    return out, lse


def assert_right(found, given):
    out, lse = one_by_one(given)
    torch.testing.assert_close(found[0].float().cpu(), out, rtol=0, atol=8 * torch.finfo(found[0].dtype).eps)
    torch.testing.assert_close(found[1].cpu(), lse, rtol=0, atol=1e-3)


def outputs(q):
    """`out` is not aligned, and `lse` is transposed."""
    return dict(out=q.new_full((*q.shape[:2], 513), 7)[..., 1:], lse=q.new_full(q.shape[1::-1], 7).float().T)


def awkward_batches(kernels, device, dtype):
    for options, causal in [({}, True), (dict(heads=3, page_size=1), False), (dict(heads=33, kv_dtype=E4M3), True)]:
        given = ragged(dtype, **options) | {"causal": causal}
        moved = on(device, given)
        assert_right(kernels.mla_decode_ragged(**moved, **outputs(moved["q"])), given)


def a_pair_of_slices(kernels, device, dtype):
    given = ragged(dtype, heads=9, page_size=5)
    moved = on(device, given)
    q = moved["q"][..., :512], moved["q"].transpose(0, 1).contiguous().transpose(0, 1)[..., 512:]
    assert_right(kernels.mla_decode_ragged(**moved | {"q": q}, **outputs(moved["q"])), given)


CASES = [awkward_batches, a_pair_of_slices]


def unreached_in_the_interpreter(folder):
    """Attention itself stays with its reference."""
    function, one = Interpreted(folder, ops=OWN).mla_decode_ragged, example(OWN[1], declaration(OWN[1]).forms[-1])
    wanted = one.copy().run(function)
    return unreached(function, one, lambda found: agree(found, wanted, {}), unbacked(FAR_BYTES))
