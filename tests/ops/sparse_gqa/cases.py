"""The hard cases of sparse_gqa. The CPU reference, the interpreted kernels and the GPU must all pass them.

Each takes a `Trial`. Those in LONG have hundreds of tokens, and also take a smaller number for the interpreter.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from autotune.measure import gate
from autotune.ops.problem import problem
from autotune.runtime.tensors import DTYPES

INF, NAN, JUNK = torch.inf, torch.nan, 2**31 - 1
PROBLEM = problem("sparse_gqa")


class Trial(NamedTuple):
    function: Callable
    device: str
    form: dict

    @property
    def width(self):
        return self.form["head_dim"]

    @property
    def is_int8(self):
        return self.form["kv_dtype"] == "int8"

    def unused(self, *sizes):
        """Keys and values that no result can hide."""
        return torch.full((*sizes, self.width), NAN), torch.full((*sizes, self.width), INF)

    def attend(self, q, keys, values, indices, lengths=None, softmax_scale=1.0, k_scale=1.0, v_scale=1.0):
        """`keys` and `values` are codes, which a 16-bit cache holds times their scale. Results come on the CPU."""
        dtype, arguments = DTYPES[self.form["dtype"]], {"indices": torch.as_tensor(indices).int()}
        for name, codes, scale in (("k", keys, k_scale), ("v", values, v_scale)):
            scale = torch.ones(codes.shape[1], self.width) * scale
            if self.is_int8:
                arguments |= {f"{name}_cache": codes.nan_to_num(127, 127).to(torch.int8), f"{name}_scale": scale}
            else:
                arguments[f"{name}_cache"] = (codes * scale[:, None]).to(dtype)
        if lengths is not None:
            arguments["seq_lens"] = torch.tensor(lengths, dtype=torch.int32)
        q = q.expand(*arguments["indices"].shape[:2], -1, self.width).to(dtype).contiguous()
        arguments |= {"q": q, "out": torch.full_like(q, NAN), "lse": torch.full(q.shape[:3], NAN)}
        found = self.function(**{n: x.to(self.device) for n, x in arguments.items()}, softmax_scale=softmax_scale)
        return [result.cpu() for result in found]

    def marks(self, count):
        """Values in which each position has a 1 in a channel of its own, as far as there are channels."""
        return torch.eye(self.width)[torch.arange(count) % self.width]


def require(found, out, lse):
    """`out` may be off by two roundings, as a split's result may be rounded too."""
    out, lse = (torch.as_tensor(right).float().expand_as(one) for right, one in zip((out, lse), found, strict=True))
    torch.testing.assert_close(found[0].float(), out, rtol=1.01 * torch.finfo(found[0].dtype).eps, atol=1e-7)
    torch.testing.assert_close(found[1], lse, rtol=1e-6, atol=3e-5)


def require_counts(trial, found, counts):
    """With equal scores and `marks`, the result tells how often each row took each position."""
    totals = counts.sum(-1, keepdim=True)
    require(found, (counts @ trial.marks(counts.shape[-1]) / totals.clamp(min=1))[:, :, None], totals.log())


def padding_is_skipped_unread_and_a_repeat_counts_twice(trial):
    keys, values = trial.unused(1, 1, 50)
    listed = [0, 7, 49]
    keys[..., listed, :], values[..., listed, :] = 1, trial.marks(50)[listed]
    indices = torch.tensor([-1, 50, JUNK, -JUNK - 1, -50]).repeat(1, 3, 27)
    indices[0, 0, [0, 70, 71, 134]] = torch.tensor([49, 7, 0, 7])
    indices[0, 1, 134] = 0
    counts = torch.zeros(1, 3, 50)
    counts[0, 0, listed], counts[0, 1, 0] = torch.tensor([1.0, 2, 1]), 1

    require_counts(trial, trial.attend(torch.zeros(2, 1), keys, values, indices), counts)


def a_row_with_no_key_is_zero_when_all_its_splits_are_empty(trial):
    require(trial.attend(torch.ones(2, 1), *trial.unused(1, 1, 4), torch.full((1, 1, 130), 2), [2]), 0, -INF)


def a_list_of_one_entry_gives_its_value(trial):
    keys, values = trial.unused(1, 1, 3)
    keys[..., 1, :], values[..., 1, :] = 1, -128

    require(trial.attend(torch.ones(1, 1), keys, values, [[[1]]], [3]), -128, trial.width)


def each_token_sees_its_own_prefix(trial):
    lengths, seen = [33, 2, 40, -JUNK - 1], torch.tensor([[31, 32, 33], [0, 1, 2], [38, 39, 40], [0, 0, 0]])
    keys, values = trial.unused(4, 1, 40)
    for sequence, length in enumerate(seen[:, -1].tolist()):
        keys[sequence, 0, :length], values[sequence, 0, :length] = 0, trial.marks(length)

    found = trial.attend(torch.zeros(2, 1), keys, values, torch.arange(42).repeat(4, 3, 1), lengths)

    require_counts(trial, found, (torch.arange(40) < seen[..., None]).float())


def hugely_negative_scores_beat_padding(trial):
    """The two best keys tie, at the two ends of a list whose middle is empty."""
    keys, values = torch.zeros(2, 1, 1, 20, trial.width)
    keys[..., 0], values[..., :] = -100, 100
    keys[..., [3, 19], 0], values[..., 3, :], values[..., 19, :] = -99, 2, 4
    indices = [[[*range(10), *[-1] * 130, *range(10, 20)]]]

    found = trial.attend(1024 * torch.eye(trial.width)[[0, 0]], keys, values, indices, softmax_scale=2.0**20)

    require(found, 3, -99 * 2.0**30)


def products_outside_the_range_of_fp16_are_right(trial):
    """Above it and below it. On an int8 cache the two best values are above it too, but their mean is not."""
    keys, values = trial.unused(1, 1, 3)
    keys[..., :], values[..., :] = torch.tensor([[127.0], [126], [127]]), torch.tensor([[96.0], [127], [-32]])
    indices, v_scale = [[[0, 1, *[-1] * 70, 2]]], 1024.0 if trial.is_int8 else 256.0
    for query, k_scale, softmax_scale in [(4096.0, 64.0, 1.0), (2.0**-14, 2.0**-16, 2.0**30)]:
        found = trial.attend(torch.full((1, 1), query), keys, values, indices, None, softmax_scale, k_scale, v_scale)

        require(found, 32 * v_scale, query * k_scale * softmax_scale * 127 * trial.width + math.log(2))


def a_large_query_keeps_more_than_11_bits_of_its_scales(trial):
    """The first key scores 1, all of it from the 14th bit of a scale. A 16-bit cache has that score in the key."""
    q, k_scale = torch.zeros(1, trial.width), torch.ones(trial.width)
    keys, values = torch.zeros(2, 1, 1, 2, trial.width)
    q[0, :2], values[..., 0, :] = torch.tensor([1.0, -1]), 1
    if trial.is_int8:
        keys[..., 0, :2], k_scale[0] = 64, 1 + 2**-13
    else:
        keys[..., 0, 0] = 2**-7

    found = trial.attend(q, keys, values, [[[0, 1]]], None, 128.0, k_scale)

    require(found, math.e / (1 + math.e), math.log(1 + math.e))


def a_huge_product_on_codes_of_zero_leaves_the_others_their_bits(trial):
    """The first key scores 1 through a product that is under 2^-20 of the largest. The second head has no such one."""
    q, k_scale = torch.zeros(2, trial.width), torch.ones(trial.width)
    keys, values = torch.zeros(2, 1, 1, 2, trial.width)
    q[0, 0], q[:, 37], k_scale[0], keys[..., 0, 37], values[..., 0, :] = 1024, 1 / 64 + 2**-12, 32, 64, 1
    score = 1 + 2**-6

    found = trial.attend(q, keys, values, [[[0, 1]]], None, 1.0, k_scale)

    require(found, 1 / (1 + math.exp(-score)), math.log(1 + math.exp(score)))


def a_query_of_nan_spoils_only_its_own_row_and_only_if_it_has_keys(trial):
    keys, values = torch.zeros(1, 1, 2, trial.width), torch.ones(1, 1, 2, trial.width)
    q = torch.zeros(2, trial.width)
    q[0, 5] = NAN

    out, lse = trial.attend(q, keys, values, [[[0, *[-1] * 130, 1], [-1] * 132]])

    assert out[0, 0, 0].isnan().all() and lse[0, 0, 0].isnan()
    require((out[0, 0, 1], lse[0, 0, 1]), 1, math.log(2))
    require((out[0, 1], lse[0, 1]), 0, -INF)


def each_head_uses_its_own_kv_head_and_scales(trial, group):
    """Head i wants the key that has a 1 in channel i % 32, which each KV head keeps at another position."""
    kv_head, position, channel = torch.arange(3)[:, None], torch.arange(32), torch.arange(trial.width)
    keys = torch.eye(trial.width)[(position + kv_head) % 32][None]
    values = (position + 40 * kv_head)[None, ..., None].float().expand_as(keys)
    k_scale, v_scale = 2.0 ** ((channel + kv_head) % 3), 2.0 ** -((channel + 2 * kv_head) % 5)
    wanted, own = torch.arange(3 * group) % 32, torch.arange(3 * group) // group

    found = trial.attend(
        64 * torch.eye(trial.width)[wanted], keys, values, position[None, None], [32], 1.0, k_scale, v_scale
    )

    require(found, ((wanted - own) % 32 + 40 * own)[:, None] * v_scale[own], 64 * k_scale[own, wanted])


def transposed_tensors_and_odd_offsets_are_honoured(trial, shift=0):
    """Indices start on 4 bytes only. With a `shift`, no other tensor is aligned either."""

    def moved(name, tensor):
        offset = 1 if name == "indices" else shift
        order = {"q": (2, 0, 1, 3), "out": (1, 2, 0, 3), "lse": (2, 1, 0)}.get(name, range(tensor.dim()))
        strides = torch.empty_permuted(tensor.shape, list(order)).stride()
        return tensor.new_empty(tensor.numel() + offset).as_strided(tensor.shape, strides, offset).copy_(tensor)

    shape = {"heads": 4, "kv_heads": 2, "batch": 2, "q_len": 2, "k": 15} | trial.form
    inputs, expected = gate.pose(PROBLEM, shape, trial.device)
    given = inputs | {name: gate.poison(room) for name, room in PROBLEM.outputs(shape, trial.device).items()}

    found = trial.function(**{name: moved(name, x) if torch.is_tensor(x) else x for name, x in given.items()})

    for name, result in zip(("out", "lse"), found, strict=True):
        gate.checked_error(name, result, expected[name])


def neighbouring_rows_keep_to_their_own_lists(trial, tokens=300, group=12):
    """Each lists two thirds of its prefix, and later positions too. One alone lists a slot, which then turns NaN."""
    length, lone = tokens + 20, tokens // 2
    position, token = torch.arange(length), torch.arange(tokens)[:, None]
    listed = ((position + token) % 3 != 0) & (position != 4)
    listed[lone, 4] = True
    keys, values = trial.unused(1, 1, length + 5)
    keys[0, 0, :length], values[0, 0, :length] = 0, trial.marks(length)
    indices = position.where(listed, -1)[None, :, torch.randperm(length)]
    counts, others = (listed & (position <= token + 20)).float()[None], token[:, 0] != lone

    require_counts(trial, trial.attend(torch.zeros(group, 1), keys, values, indices, [length]), counts)

    values[0, 0, 4] = NAN
    out, lse = trial.attend(torch.zeros(group, 1), keys, values, indices, [length])

    require_counts(trial, (out[:, others], lse[:, others]), counts[:, others])
    assert trial.is_int8 or out[0, lone].isnan().all()


def lists_may_span_a_long_cache(trial, tokens=200):
    """Every other row has the two ends of the cache, and the rest a short run in its middle."""
    length, token = 70_000, torch.arange(tokens)[:, None]
    indices = torch.where(token % 2 == 0, torch.tensor([0, 65_536, length - tokens]), 40_000 + token + torch.arange(3))
    keys, values = trial.unused(1, 1, length)
    keys[0, 0, indices], values[0, 0, indices] = 0, torch.eye(trial.width)[indices % 61]

    found = trial.attend(torch.zeros(2, 1), keys, values, indices[None], [length])

    require(found, torch.eye(trial.width)[indices % 61].mean(1)[:, None], math.log(3))


def slices_pass_the_gate(trial, tokens=260, group=12):
    sizes = {"heads": 2 * group, "kv_heads": 2, "batch": 1 + tokens // 128, "q_len": tokens, "k": 5 * tokens // 4 + 10}
    gate.verify(PROBLEM, trial.function, sizes | trial.form, trial.device, gaps=True)


def for_groups(case, groups=(1, 5, 12, 20)):
    return {f"{case.__name__}-{group}": partial(case, group=group) for group in groups}


def named(*cases):
    return {case.__name__: case for case in cases}


SHORT = for_groups(each_head_uses_its_own_kv_head_and_scales) | named(
    padding_is_skipped_unread_and_a_repeat_counts_twice,
    a_row_with_no_key_is_zero_when_all_its_splits_are_empty,
    a_list_of_one_entry_gives_its_value,
    each_token_sees_its_own_prefix,
    hugely_negative_scores_beat_padding,
    products_outside_the_range_of_fp16_are_right,
    a_large_query_keeps_more_than_11_bits_of_its_scales,
    a_huge_product_on_codes_of_zero_leaves_the_others_their_bits,
    a_query_of_nan_spoils_only_its_own_row_and_only_if_it_has_keys,
    transposed_tensors_and_odd_offsets_are_honoured,
)
LONG = (
    for_groups(neighbouring_rows_keep_to_their_own_lists, (5, 12))
    | for_groups(slices_pass_the_gate)
    | named(lists_may_span_a_long_cache)
)
CASES = SHORT | LONG
