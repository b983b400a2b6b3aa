"""A few configs of a variant, with every knob value between them."""

import functools
import itertools

from autotune.ops import Scope, operation
from autotune.spaces.space import load_space

DEALT_PAIRS = {("balanced", 0), ("paired", 1)}  # these two knobs meet in the schedule, so they are sampled together
# Keys that have no default. These are projections of DeepSeek-V3, a size off the grid for tiles of 24 tokens, and a
# weight that is narrow enough to split. The indexer has a variant that only pages of an odd size are offered.
KEYS = {
    "fp8_block_gemm": [
        {"n": 2112, "k": 7168},
        {"n": 7168, "k": 16384},
        {"m": 24, "n": 2112, "k": 7168},
        {"n": 576, "k": 7168},
    ],
    "paged_indexer_logits": [{}, {"page_size": 1}],
}


@functools.cache
def space_of(op):
    return load_space(operation(op))


@functools.cache
def searched(op, gpu, form_index):
    space = space_of(op)
    keys = (
        space.op.checked_shape(space.op.forms[form_index] | key, op, needs_axes=False) for key in KEYS.get(op, [{}])
    )
    shapes = (shape for fixed in keys for shape in space.op.usual_shapes(fixed, Scope()))
    return sorted({c for shape in shapes for c in space.feasible(shape, gpu)})


def covering(op, name, gpu):
    """(candidate, form) pairs: the variant's fallbacks, then what a search would try. A family's dtypes take turns."""
    space, pairs = space_of(op), []
    families = itertools.groupby(enumerate(space.op.forms), lambda item: space.op.family(item[1]))
    for number, (_, family) in enumerate(families):
        indices, forms = zip(*family, strict=True)
        chosen = [c for c in space.fallbacks if c.variant == name]
        pool = own = [c for c in searched(op, gpu, indices[0]) if c.variant == name]
        while True:
            covered = {setting for candidate in chosen for setting in candidate.settings}
            if not (pool := [c for c in pool if not covered.issuperset(c.settings)]):
                break
            chosen.append(max(pool, key=lambda candidate: len(set(candidate.settings) - covered)))
        chosen += [c for c in own if set(c.settings) >= DEALT_PAIRS][:1]
        pairs += zip(chosen, itertools.cycle(forms[::-1] if number // 2 % 2 else forms))
    return pairs
