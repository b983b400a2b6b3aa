"""Calls whose answers follow from counting, with no reference.

A key's rotary channels spell its position, and values are small whole numbers, so every dtype holds them exactly. Heads
take turns: one gives all its weight to the newest key that it sees, one to the oldest, and one spreads it evenly.
"""

from typing import NamedTuple

import torch

from autotune.ops.mla_decode.inputs import shuffled_pages
from autotune.runtime.tensors import DTYPES

KV_SCALE = 0.5
GAP = 32  # between the scores of neighbouring keys
PLACES = 16 ** torch.arange(5)
DIGITS = [512, 527, 544, 559, 575]  # the channels that hold a position's digits


class Case(NamedTuple):
    inputs: dict
    out: torch.Tensor
    lse: torch.Tensor

    @property
    def dtype(self):
        q = self.inputs["q"]
        return (q if torch.is_tensor(q) else q[0]).dtype

    def changed(self, **inputs):
        return self._replace(inputs=self.inputs | inputs)

    def check(self, out, lse, label=""):
        """One rounding of a split's output and one of the result. A row with no key is exact."""
        eps, largest = torch.finfo(out.dtype).eps, float(self.out.abs().max())

        def named(message):
            return f"{label}: {message}"

        torch.testing.assert_close(lse, self.lse, rtol=2**-21, atol=2**-16, msg=named)
        torch.testing.assert_close(out.float(), self.out, rtol=eps / 2, atol=eps / 2 * largest, msg=named)
        assert not out[self.lse == -torch.inf].any(), label


def paged(keys, lengths, page_size, bound, kv_dtype, kv_scale=KV_SCALE, pages=0):
    """The inputs that hold `keys`, which are packed [sum(lengths), 576]. Unused slots hold NaN and infinity."""
    table, left = shuffled_pages(lengths, page_size, bound, pages)
    sequence, position = _owners(lengths)
    cache = keys.new_full((*left.shape, 576), torch.nan)
    if kv_dtype != "fp8":
        cache[..., 1::2] = torch.inf
    cache[table[sequence, position // page_size], position % page_size] = keys
    inputs = {"kv_cache": cache, "block_table": table, "seq_lens": lengths.int()}
    if kv_dtype == "fp8":
        inputs |= {"kv_cache": (cache / kv_scale).to(DTYPES["fp8"]).view(torch.uint8), "kv_scale": kv_scale}
    return inputs


def _owners(lengths):
    sequence = torch.repeat_interleave(lengths)
    return sequence, torch.arange(len(sequence), device=lengths.device) - (lengths.cumsum(0) - lengths)[sequence]


def counting(lengths, form, device, *, heads, q_len=1, page_size=64, causal=True, bound=None, pages=0):
    bound, dtype = bound or max(lengths) + 70, DTYPES[form["dtype"]]
    lengths, places = torch.tensor(lengths, device=device), PLACES.to(device)
    _, position = _owners(lengths)
    keys = torch.randint(-2, 3, (len(position), 576), device=device).to(dtype)
    keys[:, DIGITS] = (position[:, None] // places % 16).to(dtype)
    sign = torch.tensor([1, -1, 0], device=device).repeat(heads)[:heads]
    q = keys.new_zeros(len(lengths), q_len, heads, 576)
    q[..., DIGITS] = (sign[:, None] * places / 256).to(dtype)
    inputs = paged(keys, lengths, page_size, bound, form["kv_dtype"], pages=pages)

    seen = (lengths[:, None] - causal * torch.arange(q_len - 1, -1, -1, device=device)).clamp(min=0)
    first = (lengths.cumsum(0) - lengths)[:, None].expand_as(seen)
    sums = torch.cat([keys.new_zeros(512, 1), keys[:, :512].T], 1).float().cumsum(1).T

    def mean(start, stop):
        return (sums[first + stop] - sums[first + start]) / (stop - start).clamp(min=1)[..., None]

    none, kinds = torch.zeros_like(seen), torch.arange(heads, device=device) % 3
    out = torch.stack([mean((seen - 1).clamp(min=0), seen), mean(none, seen.clamp(max=1)), mean(none, seen)], 2)
    lse = torch.stack([GAP * (seen - 1.0), none.float(), seen.log()], 2).masked_fill(seen[..., None] == 0, -torch.inf)
    options = {"softmax_scale": 256.0 * GAP, "causal": causal}
    return Case({"q": q, **inputs, **options}, out[:, :, kinds], lse[:, :, kinds])
