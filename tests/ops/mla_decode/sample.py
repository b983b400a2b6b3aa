"""A few configs of each variant that the search space holds, with every knob value between them."""

import functools
import itertools
import random

from autotune.ops import operation
from autotune.spaces.space import load_space

OP = operation("mla_decode")
SPACE = load_space(OP)


def shape(heads=16, q_len=1, batch=1, kv_len=1024, page_size=64, dtype="bf16", kv_dtype=None):
    sizes = {"heads": heads, "q_len": q_len, "batch": batch, "kv_len": kv_len, "page_size": page_size}
    return {**sizes, "dtype": dtype, "kv_dtype": kv_dtype or dtype}


def covering(name, gpu, kv_dtype):
    """The variant's fallbacks, then configs that a search would try, and then any that its constraints allow."""
    sizes = itertools.product((16, 20, 64, 128), (1, 32), (1024, 131072))
    form = next(form for form in OP.forms if form["kv_dtype"] == kv_dtype)
    shapes = [shape(heads, 1, batch, kv_len, **form) for heads, batch, kv_len in sizes]

    def is_valid(candidate):
        return any(not SPACE.broken_constraint(candidate, one, gpu) for one in shapes)

    every = [SPACE.candidate(name, config) for config in SPACE.variants[name].configs()]
    random.Random(0).shuffle(every)
    searched = {candidate for one in shapes for candidate in _feasible(tuple(one.items()), gpu)}
    chosen = [candidate for candidate in SPACE.fallbacks if candidate.variant == name and is_valid(candidate)]
    for allowed in (searched.__contains__, is_valid):
        covered = {setting for candidate in chosen for setting in candidate.settings}
        pool = [c for c in every if not (chosen and covered.issuperset(c.settings)) and allowed(c)]
        while pool:
            chosen.append(max(pool, key=lambda candidate: len(set(candidate.settings) - covered)))
            covered.update(chosen[-1].settings)
            pool = [candidate for candidate in pool if not covered.issuperset(candidate.settings)]
    return chosen


@functools.cache
def _feasible(items, gpu):
    return SPACE.feasible(dict(items), gpu)


def sampled(name, gpu):
    """(candidate, form) pairs for each kind of cache. The configs take turns at bf16 and fp16."""
    pairs = []
    for family in ("bf16", "fp8"):
        candidates = covering(name, gpu, family)
        forms = [form for form in OP.forms if OP.family(form) == OP.family({"kv_dtype": family})]
        pairs += zip(candidates * 2 if len(candidates) == 1 else candidates, itertools.cycle(forms))
    return pairs


def builds_for(builder, name, gpu):
    """{(candidate, dtype, kv_dtype): a future kernel}."""
    return {(c, *form.values()): builder.build(SPACE, c, form, gpu.arch) for c, form in sampled(name, gpu)}
