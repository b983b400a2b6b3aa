"""Which kernels may suit a call that has had no trial."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from ..spaces.space import Candidate

ESTIMATE = "estimate"  # a derived value that a variant may have. Its time is expected to grow with it.
ESTIMATED = 3  # of each variant

Traits = Mapping[Candidate, Mapping[str, int]]


def most_like(model: Candidate, pool: Sequence[Candidate]) -> Candidate | None:
    """Of the same variant, and nearest in its knobs."""

    def distance(other: Candidate) -> float:
        pairs = zip(model.settings, other.settings, strict=True)
        return sum(abs(math.log2((abs(ours) + 1) / (abs(theirs) + 1))) for (_, ours), (_, theirs) in pairs)

    return min((one for one in pool if one.variant == model.variant), key=distance, default=None)


def best_estimated(traits: Traits, winners: Sequence[Candidate]) -> Iterator[Candidate]:
    """A kernel for each of the least estimates. Among equals, it takes after the first of `winners` of its variant."""
    estimated = [one for one in traits if ESTIMATE in traits[one]]
    for variant in dict.fromkeys(one.variant for one in estimated):
        own = sorted((one for one in estimated if one.variant == variant), key=lambda one: traits[one][ESTIMATE])
        model = next((one for one in winners if one.variant == variant), own[0])
        for _, equals in itertools.islice(itertools.groupby(own, lambda one: traits[one][ESTIMATE]), ESTIMATED):
            yield most_like(model, list(equals)) or model
