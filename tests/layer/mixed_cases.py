"""Calls that give each sequence its own form. Each case takes a Trial and a layer, and runs wherever that does."""

import copy
import operator
import random

import torch

from tests.interpreter import Interpreted
from tests.layer.models import checkpoint, config_of
from tests.layer.serving import FP16_ERROR, Server, error, requests_for
from tests.promises.cases import Trial, same_bytes
from tests.promises.interpreted import FP16, INTERPRETED

CONFIG = config_of("deepseek-v3", num_attention_heads=16)  # so a group has 4 rows
# Decodes lie before, between and after two prefills, of which one is fresh. One request is idle.
CONTEXTS, COUNTS = (60, 13, 70, 9, 0, 30), (1, 11, 2, 0, 9, 1)
PREFILLS = 13 + 11 + 9
PLANS = {
    "told": dict(decode_seqlen_q=2, max_prefill_total=PREFILLS),
    "told, in chunks": dict(decode_seqlen_q=2, max_prefill_total=PREFILLS, chunk_size=12),
    "told, with long decodes": dict(decode_seqlen_q=9, max_prefill_total=24),
    "untold": dict(decode_seqlen_q=2),
    "untold, in chunks": dict(decode_seqlen_q=2, max_seq_len=72, max_total_len=205, chunk_size=110),
    "in groups": {},
}


def primed(device, kv_dtype=None, page_size=16, contexts=CONTEXTS, counts=COUNTS):
    """A server that has cached the contexts, or what would do as well."""
    server = Server(requests_for(CONFIG, [contexts, counts], device=device), kv_dtype, page_size)
    for row, context in zip(server.table, contexts, strict=True):
        position = torch.arange(context, device=device)
        rows = torch.randn(context, 576, device=device).to(server.cache.dtype).view(torch.uint8)
        server.cache.view(torch.uint8)[row[position // page_size], position % page_size] = rows
    server.done = [*contexts]
    return server


def agrees_with_the_absorbed_form(trial, layer, options, reference=None, **cache):
    server, scale = primed(trial.device, **cache), {"kv_scale": 0.5} if cache.get("kv_dtype") else {}
    wanted = copy.deepcopy(server).serve(reference or layer, [COUNTS], form="absorbed", **scale)
    found = server.serve(layer, [COUNTS], before=2, after=1, **options, **scale)
    assert error(found, wanted) < FP16_ERROR
    trial.settle()


def a_broken_bound_voids_the_call(trial, layer, options, **_):
    server = primed(trial.device)
    (hidden, cache, table, offsets, lengths), before = server.arguments(COUNTS, after=3), server.cache.clone()
    good = dict(options, cu_seqlens=offsets, seq_lens=lengths, max_seqlen_q=11)
    changes = {
        "11 new tokens": dict(max_seqlen_q=10), "a length of 72": dict(max_seq_len=71),
        "cu_seqlens that fall": dict(cu_seqlens=offsets.flip(0)),
    }  # fmt: skip
    if total := options.get("max_prefill_total"):
        changes[f"add up to {total}, .* max_prefill_total"] = dict(max_prefill_total=total - 1)
    for message, change in changes.items():
        with trial.breaking(message):
            assert layer(hidden, cache, table, **good | change).isnan().all()
        assert same_bytes(cache, before)


def a_bad_page_voids_its_sequence(trial, layer, options, **_):
    """That of a prefill, and that of the decode between the prefills."""
    server = primed(trial.device)
    server.table[1, 1] = server.table[2, 4] = 1 << 30
    with trial.breaking("the page 1073741824 for a new token"):
        parts = server.step(layer, COUNTS, **options)
        assert all(part.isnan().all() if i in (1, 2) else part.isfinite().all() for i, part in enumerate(parts))


def one_layer_follows_sizes_and_hints_that_change(trial, layer, seed, reference):
    """So most calls meet code that was traced for others. The interpreter's temporaries start as NaN."""
    draw = random.Random(seed)
    for _ in range(25):
        counts = [draw.choice([0, 1, 1, 2, 11]) for _ in range(draw.randint(1, 4))] + [draw.randint(1, 12)]
        contexts = [draw.choice([0, draw.randint(1, 70)]) for _ in counts]
        lengths, decode_len = [*map(operator.add, contexts, counts)], draw.choice([0, 1, 2, 9])
        prefills = sum(length for length, count in zip(lengths, counts, strict=True) if count > decode_len)
        options = dict(decode_seqlen_q=decode_len, max_prefill_total=draw.choice([None, prefills + draw.randint(0, 9)]))
        options |= dict(max_seqlen_q=max(counts) + draw.choice([0, 20]), chunk_size=draw.choice([60, 999]))
        server = primed(trial.device, contexts=contexts, counts=counts)
        wanted = copy.deepcopy(server).serve(reference, [counts], form="absorbed")
        found = server.serve(layer, [counts], before=draw.choice([0, 2]), after=draw.choice([0, 1]), **options)
        assert error(found, wanted) < FP16_ERROR, (contexts, counts, options)
    trial.settle()


def run_in_the_interpreter(case, options, cache, folder, ops=INTERPRETED):
    """The projections stay with the references."""
    torch.manual_seed(0)
    own = Interpreted(folder, ops=ops)
    ours, theirs = own.layer_class(), own.layer_class(is_reference=True)
    weights = checkpoint(CONFIG)
    layer, reference = (kind.from_state_dict(CONFIG, weights) for kind in (ours, theirs))
    case(Trial(own, "cpu", FP16), layer, options, reference=reference, **cache)
