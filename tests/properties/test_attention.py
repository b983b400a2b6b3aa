"""Each attention function against float32, on random calls. They run on a GPU where there is one."""

import itertools

import torch

from autotune.runtime.reference.codes import E4M3, packed_rows, unpacked_rows
from tests.properties.drawing import DEVICE, JUNK_PAGE, assert_attends, attend, causal_counts, listed_counts

SCALE, LONGEST = 0.07, 3000 if DEVICE == "cuda" else 200


def as_given(draw, q):
    """The joined query, or its two parts."""
    return draw.view(q) if draw.random() < 0.5 else (draw.view(q[..., :512]), draw.view(q[..., 512:]))


def test_mla_decode(kernels, draw):
    batch, q_len, heads = draw.choice([1, 3, 9, 33]), draw.choice([1, 1, 2, 5]), draw.choice([3, 16, 20, 64, 128])
    page_size, causal, kv_scale = draw.choice([1, 5, 16, 64, 64, 128]), draw.random() < 0.8, draw.choice([None, 0.4])
    lengths = [draw.length(LONGEST) for _ in range(batch)]
    counts = [-(-length // page_size) for length in lengths]
    cache = draw.normal(sum(counts) + 1, page_size, 576).to(E4M3 if kv_scale else draw.dtype)
    table = draw.ints([[JUNK_PAGE] * (max(counts) + draw.choice([1, 140_000 // page_size]))]).repeat(batch, 1)
    q, wanted, used = draw.normal(batch, q_len, heads, 576), [], torch.zeros(cache.shape[:2], device=DEVICE).bool()
    for b, pages in enumerate(torch.randperm(sum(counts), device=DEVICE).split(counts)):
        table[b, : len(pages)], position = pages, torch.arange(lengths[b], device=DEVICE)
        used[slots := (pages[position // page_size], position % page_size)] = True
        keys, seen = cache.float()[slots][:, None] * (kv_scale or 1), causal_counts(q_len, lengths[b], causal)
        wanted.append(attend(q[b].float() * SCALE, keys, keys[..., :512], seen))
        draw.spoil(q[b], ~seen.any(1))
    cache.view(torch.uint8)[~used] = 255
    if kv_scale and draw.random() < 0.5:
        kv_scale = torch.tensor([kv_scale], device=DEVICE)

    out, lse = kernels.mla_decode(
        as_given(draw, q), draw.view(cache), draw.view(table, 4), draw.ints(lengths), softmax_scale=SCALE,
        causal=causal, kv_scale=kv_scale, max_seq_len=draw.choice([None, max(*lengths, 1)]),
        batch_invariant=draw.random() < 0.15 and (DEVICE == "cuda" or batch < 9),
    )  # fmt: skip

    assert_attends(out, lse, [torch.stack(parts) for parts in zip(*wanted, strict=True)])


def test_mla_prefill(kernels, draw):
    (width, value_width), heads = draw.choice([(192, 128), (256, 256)]), draw.choice([1, 3, 16])
    sizes = [(draw.length(LONGEST // 4), draw.length(LONGEST // 2)) for _ in range(draw.choice([1, 2, 7]))]
    q_ends, k_ends = (
        [*itertools.accumulate(lengths, initial=draw.randint(0, 3))] for lengths in zip(*sizes, strict=True)
    )
    q, k = draw.normal(q_ends[-1] + 2, heads, width), draw.normal(k_ends[-1] + 2, heads, width)
    k[..., -64:] = k[:, :1, -64:].clone()
    v, causal, is_e4m3 = draw.normal(len(k), heads, value_width), draw.random() < 0.7, draw.random() < 0.2
    if is_e4m3:
        q, k, v = (rows.to(E4M3).to(draw.dtype) for rows in (q, k, v))
    wanted = []
    for (first, end), (start, stop) in zip(itertools.pairwise(q_ends), itertools.pairwise(k_ends), strict=True):
        seen = causal_counts(end - first, stop - start, causal)
        wanted.append(attend(q[first:end].float() * SCALE, k[start:stop], v[start:stop], seen))
        draw.spoil(q[first:end], ~seen.any(1))
    for rows, ends in ((q, q_ends), (k, k_ends), (v, k_ends)):
        rows[: ends[0]] = rows[ends[-1] :] = torch.nan
    q, k, v = (draw.view(rows.to(E4M3) if is_e4m3 else rows) for rows in (q, k, v))

    out, lse = kernels.mla_prefill(
        q, draw.choice([k, (k[..., :-64], k[:, 0, -64:])]), v, draw.ints(q_ends), draw.ints(k_ends),
        max_seqlen_q=max(count for count, _ in sizes), softmax_scale=SCALE, causal=causal,
        **dict.fromkeys(("q_scale", "k_scale", "v_scale"), 1.0 if is_e4m3 else None),
    )  # fmt: skip

    own = slice(q_ends[0], q_ends[-1])
    assert_attends(out[own], lse[own], [torch.cat(parts) for parts in zip(*wanted, strict=True)])


def lists(draw, rows, k, slots):
    """With repeats, and padding of every kind anywhere. Some lists have nothing else."""
    indices = torch.randint(slots, (rows, k), device=DEVICE)
    junk = draw.ints([-1, -1, -(2**31), slots, 2**31 - 1])[torch.randint_like(indices, 5)]
    shares = torch.tensor([draw.choice([0, 0.3, 0.99, 2]) for _ in range(rows)], device=DEVICE)
    return junk.where(torch.rand(rows, k, device=DEVICE) < shares[:, None], indices).int()


def test_sparse_mla(kernels, draw):
    tokens, heads, k = (
        draw.choice([1, 3, 10, 37]),
        draw.choice([3, 8, 16, 64, 128]),
        draw.choice([1, 77, LONGEST * 2 // 3]),
    )
    rows, q = draw.normal(5, 23, 576), draw.normal(tokens, heads, 576)
    cache = packed_rows(rows[..., :512], rows[..., 512:]) if draw.random() < 0.5 else rows.clone()
    keys = (unpacked_rows(cache, draw.dtype) if cache.itemsize == 1 else rows).view(-1, 1, 576)
    indices = lists(draw, tokens, k, len(keys))
    counts = listed_counts(indices, len(keys))
    wanted = attend(q.float() * SCALE, keys, keys[..., :512], counts)
    draw.spoil(q, ~counts.any(1))
    cache.view(torch.uint8).flatten(0, 1)[~counts.any(0)] = 255

    found = kernels.sparse_mla(
        as_given(draw, q),
        draw.view(cache, 32 if cache.itemsize == 1 else 16),
        draw.view(indices, 4),
        softmax_scale=SCALE,
    )

    assert_attends(*found, wanted)


def test_sparse_gqa(kernels, draw):
    batch, q_len, kv_heads, group = (draw.choice(sizes) for sizes in ([1, 3], [1, 2, 45], [1, 2], [1, 5, 12]))
    width, capacity, k = draw.choice([64, 128, 256, 256]), draw.randint(1, 200), draw.choice([1, 77, LONGEST * 2 // 3])
    q, caches = draw.normal(batch, q_len, kv_heads * group, width), draw.normal(2, batch, kv_heads, capacity, width)
    scales, real = [None, None], caches.float()
    if draw.random() < 0.5:
        caches, scales = (
            (real * 30).clamp(-128, 127).to(torch.int8),
            torch.rand(2, kv_heads, width, device=DEVICE) / 30 + 0.01,
        )
        real = caches * scales[:, None, :, None]
    lengths, wanted = [draw.length(capacity) for _ in range(batch)], []
    indices = lists(draw, batch * q_len, k, capacity).view(batch, q_len, k)
    for b, length in enumerate(lengths):
        counts = listed_counts(indices[b], length) * causal_counts(q_len, length)
        keys, values = real[:, b, :, :length].repeat_interleave(group, 1).transpose(1, 2)
        wanted.append(attend(q[b].float() * SCALE, keys, values, counts))
        draw.spoil(q[b], ~counts.any(1))
        caches[:, b, :, length:].view(torch.uint8).fill_(255)

    found = kernels.sparse_gqa(
        draw.view(q), *map(draw.view, caches), draw.view(indices, 4), softmax_scale=SCALE,
        k_scale=scales[0], v_scale=scales[1], seq_lens=draw.ints(lengths),
    )  # fmt: skip

    assert_attends(*found, [torch.stack(parts) for parts in zip(*wanted, strict=True)])


def test_merge_states(kernels, draw):
    tokens, heads, width, cut = draw.randint(1, 70), draw.randint(1, 5), draw.choice([8, 100, 512]), draw.randint(0, 9)
    q, keys, values = draw.normal(tokens, heads, 16), draw.normal(9, 1, 16), draw.normal(9, 1, width)
    counts, parts = torch.rand(tokens, 9, device=DEVICE) < 0.2, []
    for own in (slice(cut), slice(cut, None)):
        out, lse, _ = attend(q, keys[own], values[own], counts[:, own])
        parts += draw.view(out.masked_fill(lse.isinf()[..., None], torch.nan).to(draw.dtype)), draw.view(lse, 4)

    assert_attends(*kernels.merge_states(*parts), attend(q, keys, values, counts))
