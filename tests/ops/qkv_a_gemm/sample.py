"""A few configs of each built-in variant that hold every knob value between them."""

import itertools
import random

from autotune.spaces.space import load_space
from tests.samples import OP, shape

SPACE = load_space(OP)
GENERATED = [name for name, variant in SPACE.variants.items() if variant.backend != "vendor"]


def covering(name, gpu, pairs=False):
    """With `pairs`, also every value of `split` beside every tile size, since those decide the epilogue together."""
    candidates = [SPACE.candidate(name, config) for config in SPACE.variants[name].configs()]
    valid = [c for c in candidates if not SPACE.broken_constraint(c, shape(8), gpu)]
    random.Random(0).shuffle(valid)

    def traits(candidate):
        settings = candidate.settings
        splits, tiles = ([s for s in settings if s[0] in knobs] for knobs in (["split"], ["tile_m", "tile_n"]))
        return {*settings, *(itertools.product(splits, tiles) if pairs else ())}

    has = {candidate: traits(candidate) for candidate in valid}
    missing, chosen = set().union(*has.values()), []
    while missing:
        chosen.append(max(valid, key=lambda candidate: len(has[candidate] & missing)))
        missing -= has[chosen[-1]]
    return chosen
