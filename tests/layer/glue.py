"""The layer's own kernels against their references. Each case runs in the interpreter and on a GPU."""

from collections import namedtuple
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from autotune.codegen.functions import function_of
from autotune.ops import operation
from autotune.runtime.dispatch import Dispatcher
from autotune.runtime.layer import GLUE, SPARSE_GLUE
from autotune.runtime.layer.schedule import Schedule
from autotune.runtime.layer.weights import fixed_point
from autotune.runtime.replay import open_card
from autotune.runtime.selection import Catalog

Inputs = namedtuple("Inputs", "qkv q_norm kv_norm frequencies kv_cache block_table cu_seqlens seq_lens")

FREQUENCIES = [1e4 ** (-pair / 32) for pair in range(32)]
EPS, FACTOR, HEADS_WIDTH = 0.01, 1.25, 5 * 128
# Among them are sequences with no new token, and ones that are shorter than their new tokens or just fit the bound.
COUNTS, LENGTHS, BOUND = [3, 0, 1, 2, 2, 4, 1], [9, 5, 1, 0, 1, 20, -3], 20


def glue_of(package=None):
    """The functions that a package does not export. With none, they serve only the CPU."""
    own = {name: (Catalog({}, {}), Path()) for name in (*GLUE, *SPARSE_GLUE)}
    if package:
        own |= {name: (one.catalog, one.kernels) for name, one in package._DISPATCHERS.items() if name in own}
    dispatchers = {name: Dispatcher(operation(name).signature, *parts) for name, parts in own.items()}
    return SimpleNamespace(**{name: function_of(name, dispatchers, open_card) for name in own})


REFERENCES = glue_of()


def by_name(op, results):
    return SimpleNamespace(**dict(zip(operation(op).signature.results, results, strict=True)))


def prepare(kernels, inputs, schedule, **options):
    options = dict(eps=EPS, rope_factor=FACTOR, heads_width=HEADS_WIDTH) | schedule._asdict() | options
    return by_name("layer_prepare", kernels.layer_prepare(**inputs._asdict(), **options))


def inputs_for(counts, lengths, dtype, *, q_rank=40, kv_dtype=None, page_size=3, width=7):
    """There are two rows of padding at each end, and the cache starts on an odd element."""
    offsets, pages = torch.tensor([2, *counts]).cumsum(0).int(), len(counts) * width
    qkv = torch.randn(sum(counts) + 4, q_rank + (8 if q_rank else 0) + 576).to(dtype)
    cache = torch.full((pages, page_size + 1, 579), 3.0).to(kv_dtype or dtype)
    table = torch.randperm(pages).int().view(-1, width).repeat(1, 2)
    norms = torch.randn(q_rank) if q_rank else None, torch.randn(512)
    return Inputs(qkv, *norms, fixed_point(FREQUENCIES), cache, table, offsets, torch.tensor(lengths).int())


def copied(inputs, device):
    """The copy, whose cache and table are views, and all of that cache's memory."""
    copy = Inputs._make(None if tensor is None else tensor.to(device, copy=True) for tensor in inputs)
    table = copy.block_table[:, : copy.block_table.shape[1] // 2]
    return copy._replace(kv_cache=copy.kv_cache[:, 1:, 1:577], block_table=table), copy.kv_cache


def assert_near(ours, theirs, share=0.01):
    """Equal, but for a few roundings that went the other way."""
    ours, eps = ours.cpu(), torch.finfo(theirs.dtype).eps
    torch.testing.assert_close(ours.float(), theirs.float(), rtol=eps, atol=max(eps / 64, 1e-5))
    assert (ours.float() != theirs.float()).float().mean() <= share


def compare(kernels, device, inputs, schedule, interleaved=True, kv_scale=None):
    (ours, our_cache), (theirs, their_cache) = copied(inputs, device), copied(inputs, "cpu")
    scale = kv_scale.to(device) if torch.is_tensor(kv_scale) else kv_scale
    found = prepare(kernels, ours, schedule, interleaved=interleaved, kv_scale=scale)
    wanted = prepare(REFERENCES, theirs, schedule, interleaved=interleaved, kv_scale=kv_scale)

    assert_near(ours.qkv, theirs.qkv)
    assert_near(our_cache, their_cache)
    torch.testing.assert_close(found.turns.cpu(), wanted.turns, rtol=0, atol=1e-6)
    if schedule.passes:
        assert found.spans.flatten(1)[:, :-1].tolist() == wanted.spans.flatten(1)[:, :-1].tolist()
    if schedule.passes or schedule.is_mixed:
        assert not found.heads[[0, 1, -2, -1]].any()
    for name in ("queries", "sources", "lengths", "decode_lengths", "places"):
        if getattr(wanted, name) is not None:
            assert getattr(found, name).tolist() == getattr(wanted, name).tolist(), name
    return wanted


def each_form_of_an_awkward_batch(kernels, device, dtype):
    for schedule in (Schedule(BOUND, 4), Schedule(BOUND, 4, 31, 31, 1), Schedule(BOUND, 4, 33, 5, 8)):
        compare(kernels, device, inputs_for(COUNTS, LENGTHS, dtype), schedule)


def half_split_pairs_and_any_q_rank(kernels, device, dtype):
    for q_rank in (0, 2056):
        compare(kernels, device, inputs_for([2], [7], dtype, q_rank=q_rank), Schedule(BOUND, 2), interleaved=False)


def an_e4m3_cache(kernels, device, dtype):
    for kv_scale in (0.01, torch.tensor(0.3)):
        inputs = inputs_for([2, 1], [7, 1], dtype, kv_dtype=torch.float8_e4m3fn)
        compare(kernels, device, inputs, Schedule(BOUND, 2), kv_scale=kv_scale)


def more_sequences_than_one_step_plans(kernels, device, dtype):
    counts = [2 if sequence in (3, 255, 256, 299) else 0 for sequence in range(300)]
    inputs = inputs_for(counts, [6] * 300, dtype, q_rank=0, width=2)
    for schedule in (Schedule(6, 2), Schedule(6, 2, 24, 9, 4)):
        compare(kernels, device, inputs, schedule)


def the_farthest_position_has_exact_angles(kernels, device, dtype):
    """In float32, the product of a position and a frequency would be off by whole turns."""
    inputs, _ = copied(inputs_for([1], [2**31 - 1], dtype, q_rank=0), device)
    cache = inputs.kv_cache.new_zeros(1, 2**12, 576)
    inputs = inputs._replace(kv_cache=cache, block_table=inputs.block_table.new_zeros(1, 2**19))
    turns = prepare(kernels, inputs, Schedule(2**31 - 1, 1), rope_factor=1.0).turns
    angles = (2**31 - 2) * torch.tensor(FREQUENCIES, dtype=torch.float64)
    torch.testing.assert_close(turns[2].cpu(), torch.cat([angles.cos(), angles.sin()]).float(), rtol=0, atol=2e-6)


def a_norm_that_was_replaced_by_a_narrower_one_is_refused(kernels, device, dtype):
    inputs, _ = copied(inputs_for([1], [1], dtype), device)
    with pytest.raises(TypeError, match=r"kv_norm must be torch\.float32"):
        prepare(kernels, inputs._replace(kv_norm=inputs.kv_norm.to(dtype)), Schedule(1, 1))


def rows_are_moved_and_turned(kernels, device, dtype):
    """The heads are the last columns of a wider product, and are more than one program takes."""
    picks, angles = torch.tensor([2, -1, 0, 2]).int(), torch.randn(3, 64)
    for width, sources, turns, interleaved in [
        (192, None, angles, True), (256, None, angles, False), (192, picks, angles, False),
        (328, picks, angles, True), (128, picks, None, True),
    ]:  # fmt: skip
        theirs = torch.randn(3, 64 + 20 * width).to(dtype)
        ours, options = theirs.to(device, copy=True), (width, sources, turns, interleaved)
        found, wanted = _moved(kernels, ours, *options), _moved(REFERENCES, theirs, *options)
        assert_near(found, wanted)
        assert_near(ours, theirs)


def _moved(kernels, product, width, sources, turns, interleaved):
    x = product[:, 64:].unflatten(1, (20, width))
    sources, turns = (None if tensor is None else tensor.to(x.device) for tensor in (sources, turns))
    out = x if sources is None else None
    return kernels.layer_rows(x, sources=sources, turns=turns, interleaved=interleaved, out=out)


CASES = [
    each_form_of_an_awkward_batch,
    half_split_pairs_and_any_q_rank,
    an_e4m3_cache,
    more_sequences_than_one_step_plans,
    the_farthest_position_has_exact_angles,
    a_norm_that_was_replaced_by_a_narrower_one_is_refused,
    rows_are_moved_and_turned,
]
