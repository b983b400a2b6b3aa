"""Calls that break a promise. A CPU call raises before it writes. A kernel poisons what is wrong, and reports it."""

import contextlib
import math
from typing import Any, NamedTuple

import pytest
import torch

from autotune.runtime.reference.codes import E4M3
from autotune.runtime.tensors import DTYPES

BAD_OFFSETS = ([0, 60, 40, 100], [50, 10, 10, 10], [-1, 30, 60, 100], [0, 30, 60, 101], [0, 2**31 - 1, -(2**31), 100])


class Trial(NamedTuple):
    kernels: Any  # has the functions, and check_promises
    device: str
    form: dict
    is_reference: bool = False

    def ints(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def normal(self, *sizes, key="dtype"):
        values, dtype = torch.randn(*sizes, device=self.device), DTYPES[self.form.get(key, self.form["dtype"])]
        return (values * 20 if dtype == torch.int8 else values).to(dtype)

    def settle(self):
        if self.device == "cuda":
            torch.cuda.synchronize()
        self.kernels.check_promises()

    @contextlib.contextmanager
    def breaking(self, message):
        """The body's assertions after its call are reached only where a kernel ran."""
        self.settle()
        with pytest.raises(ValueError, match=message) as raised:
            yield
            self.settle()
        assert type(raised.value).__name__ == "BrokenPromiseError"
        assert ("earlier call" in str(raised.value)) != self.is_reference
        self.settle()


def same_bytes(first, second):
    return torch.equal(first.view(torch.uint8), second.view(torch.uint8))


def mla_decode(trial, heads=5, long=300):
    """The table names no page for the long sequence, so to follow it would fault."""
    cache, scale = trial.normal(2, 64, 576, key="kv_dtype"), 0.5 if trial.form["kv_dtype"] == "fp8" else None
    table = trial.ints([[1, 0, 0, 0], [1 << 30] * 4, [0] * 4])
    q = trial.normal(3, 2, heads, 576)

    def call(lengths, bound):
        options = {"softmax_scale": 0.05, "kv_scale": scale, "max_seq_len": bound}
        return trial.kernels.mla_decode(q, cache, table, trial.ints(lengths), **options)

    for length, bound in ((71, 70), (long, None), (2**31 - 1, 1000)):
        wanted = call([70, 0, -5], bound)
        with trial.breaking(f"mla_decode got a length of {length},"):
            for found, right in zip(call([70, length, -5], bound), wanted, strict=True):
                assert found[1].isnan().all() and same_bytes(found[::2].contiguous(), right[::2].contiguous())


def mla_decode_ragged(trial):
    cache, q, table = trial.normal(1, 64, 576), trial.normal(100, 1, 576), trial.ints([[0], [1 << 30], [1 << 30]])

    def call(offsets, lengths):
        return trial.kernels.mla_decode_ragged(
            q, cache, table, *map(trial.ints, (lengths, offsets)), softmax_scale=0.05
        )

    wanted = call([0, 3, 3, 100], [9, 99, 0])  # the length of a sequence with no query is not read
    for length in (65, 2**31 - 1):
        with trial.breaking(f"mla_decode got a length of {length},"):
            for found, right in zip(call([0, 3, 100, 100], [9, length, 0]), wanted, strict=True):
                assert found[3:].isnan().all() and same_bytes(found[:3], right[:3])
    for offsets in BAD_OFFSETS:
        with trial.breaking("mla_decode got cu_seqlens_q that fall"):
            assert all(found.isnan().all() for found in call(offsets, [9, 9, 9]))


def mla_prefill(trial):
    widths = (trial.form[name] for name in ("head_dim", "head_dim", "v_head_dim"))
    q, k, v = (trial.normal(100, 2, width, key="kv_dtype") for width in widths)
    scales = dict.fromkeys(("q_scale", "k_scale", "v_scale"), 1.0) if q.dtype == E4M3 else {}
    good = [0, 0, 70, 90]
    for offsets in (*((bad, good) for bad in BAD_OFFSETS), (good, BAD_OFFSETS[0]), (good, BAD_OFFSETS[3])):
        with trial.breaking("mla_prefill got cu_seqlens_.* that fall"):
            options = {"max_seqlen_q": 100, "softmax_scale": 0.1, **scales}
            out, lse = trial.kernels.mla_prefill(q, k, v, *map(trial.ints, offsets), **options)
            assert out.isnan().all() and lse.isnan().all()


def paged_indexer_logits(trial):
    q, weights = trial.normal(2, 3, 8, 128).to(E4M3), trial.normal(2, 3, 8).float()
    parts = trial.normal(2, 64 * 128).to(E4M3), trial.normal(2, 64).float()
    cache, table = torch.cat([part.view(torch.uint8) for part in parts], 1), trial.ints([[1 << 30] * 3, [1, 0, 0]])

    def call(length, bound):
        return trial.kernels.paged_indexer_logits(q, cache, weights, table, trial.ints([length, 9]), max_seq_len=bound)

    for length, bound in ((71, 70), (193, None)):
        wanted = call(0, bound)
        with trial.breaking(f"paged_indexer_logits got a length of {length},"):
            found = call(length, bound)
            assert found[:3].isnan().all() and torch.equal(found[3:, :7], wanted[3:, :7])


def topk_indices(trial):
    """The best scores lie where the table ends, so a cut range would give the worst."""
    logits, table = torch.arange(24.0, device=trial.device).expand(3, 24), trial.ints([[3, 5], [1, 0]])
    rows = {"starts": trial.ints([0, 10, 0]), "seq_ids": trial.ints([0, 1, -1])}

    def picks(end):
        return trial.kernels.topk_indices(logits, trial.ints([end, 18, 24]), 2, block_table=table, page_size=4, **rows)

    assert picks(8).tolist() == [[22, 23], [2, 3], [-1, -1]]
    with trial.breaking("topk_indices got a length of 9,"):
        assert picks(9).tolist() == [[-1, -1], [2, 3], [-1, -1]]


def sparse_gqa(trial):
    width = trial.form["head_dim"]
    q, caches = trial.normal(2, 3, 4, width), [trial.normal(2, 2, 40, width, key="kv_dtype") for _ in "kv"]
    scale = torch.full((2, width), 0.05, device=trial.device) if trial.form["kv_dtype"] == "int8" else None
    indices = trial.ints([[list(range(40))] * 3] * 2)

    def call(length):
        options = {"softmax_scale": 0.1, "k_scale": scale, "v_scale": scale, "seq_lens": trial.ints([40, length])}
        return trial.kernels.sparse_gqa(q, *caches, indices, **options)

    wanted = call(0)
    with trial.breaking("sparse_gqa got a length of 41,"):
        for found, right in zip(call(41), wanted, strict=True):
            assert found[1].isnan().all() and torch.equal(found[0], right[0])


def append_mla(trial):
    rows, cache = trial.normal(3, 576), trial.normal(2, 4, 576)
    trial.kernels.append_mla(rows[:, :512], rows[:, 512:], cache, trial.ints([-1, 7, -(2**31)]))
    before = cache.clone()
    for slot in (8, 2**31 - 2):
        with trial.breaking(f"append_mla got a slot past the end of kv_cache, which would need {slot + 1} slots"):
            trial.kernels.append_mla(rows[:, :512], rows[:, 512:], cache, trial.ints([-1, 7, slot]))
    for empty in (cache[:0], cache[:, :0]):
        trial.kernels.append_mla(rows[:, :512], rows[:, 512:], empty, trial.ints([-1] * 3))
        with trial.breaking("would need 1 slots"):
            trial.kernels.append_mla(rows[:, :512], rows[:, 512:], empty, trial.ints([-1, 0, -1]))
    assert torch.equal(cache, before) and torch.equal(cache[1, 3], rows[1])


def append_indexer_k(trial):
    cache = torch.zeros(2, 4 * 132, dtype=torch.uint8, device=trial.device)
    with trial.breaking("append_indexer_k got a slot past the end of k_cache, which would need 9 slots"):
        trial.kernels.append_indexer_k(trial.normal(2, 128), cache, trial.ints([-1, 8]))
    assert not cache.any()


def append_kv_int8(trial):
    caches, scale = (
        torch.zeros(2, 2, 1, 6, 16, dtype=torch.int8, device=trial.device),
        trial.normal(1, 16).float().abs(),
    )
    new = trial.normal(2, 1, 1, 16)
    with trial.breaking("append_kv_int8 got a length of 7,"):
        trial.kernels.append_kv_int8(new, new, *caches, trial.ints([0, 7]), k_scale=scale + 1, v_scale=scale + 1)
    assert not caches.any()


def gather_mla(trial):
    cache, out = trial.normal(3, 40, 576), trial.normal(100, 576)
    table = trial.ints([[0, 1], [2, 1], [1, 1]])
    for offsets in BAD_OFFSETS[:4]:
        with trial.breaking("gather_mla got cu_seqlens that fall"):
            assert trial.kernels.gather_mla(cache, table, trial.ints(offsets), out=out[:].zero_()).isnan().all()
    for start, page in ((79, 1), (-1, 1), (39, 3), (39, -1)):
        table[1, 1], offsets, starts = page, trial.ints([0, 3, 5, 5]), trial.ints([0, start, 0])
        with trial.breaking("gather_mla got a position outside block_table, or a page outside kv_cache"):
            found = trial.kernels.gather_mla(cache, table, offsets, starts=starts, out=out[:5].zero_())
            assert torch.equal(found[:3], cache[0, :3]) and found[3 if start < 0 else 4].isnan().all()


def _qwen_state(trial):
    """It has room for 43 tokens."""
    angles = torch.rand(100, 32, device=trial.device) * math.tau
    return trial.normal(3, 10, 128), {"norm_weight": trial.normal(128), "cos": angles.cos(), "sin": angles.sin()}


def qsa_compress(trial):
    (blocks, constants), ring, raw = _qwen_state(trial), trial.normal(3, 4, 128), trial.normal(100, 128)
    before = blocks.clone(), ring.clone()
    calls = [([0, 0, 4, 4], [99, 44, 0], "a length of 44,")]
    for offsets, lengths, message in calls + [(bad, [40] * 3, "cu_seqlens that fall") for bad in BAD_OFFSETS]:
        with trial.breaking(f"qsa_compress got {message}"):
            trial.kernels.qsa_compress(raw, blocks, ring, trial.ints(offsets), trial.ints(lengths), **constants)
    assert torch.equal(blocks, before[0]) and torch.equal(ring, before[1])


def qsa_scores(trial):
    (blocks, constants), q = _qwen_state(trial), trial.normal(100, 4, 128)

    def seen(offsets, lengths, bound=None):
        tensors = trial.ints(offsets), trial.ints(lengths)
        _, ends, lengths = trial.kernels.qsa_scores(q, blocks, *tensors, max_seq_len=bound, **constants)
        assert torch.equal(ends, lengths // 4)
        return lengths.tolist()

    for length, bound in ((44, None), (21, 20)):
        with trial.breaking(f"qsa_scores got a length of {length},"):
            assert seen([0, 2, 4, 4], [length, 20, 99], bound) == [0, 0, 19, 20] + [0] * 96
    for offsets in BAD_OFFSETS:
        with trial.breaking("qsa_scores got cu_seqlens that fall"):
            assert seen(offsets, [40] * 3) == [0] * 100


CASES = {
    case.__name__: case
    for case in (
        mla_decode, mla_decode_ragged, mla_prefill, paged_indexer_logits, topk_indices, sparse_gqa, append_mla,
        append_indexer_k, append_kv_int8, gather_mla, qsa_compress, qsa_scores,
    )
}  # fmt: skip
