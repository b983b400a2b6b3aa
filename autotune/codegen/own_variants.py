"""Finds a mistake in a user's template before any work. No row need name it, so nothing else would compile it."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from ..errors import UserError
from ..runtime.selection import Gpu
from ..runtime.signature import Shape
from ..spaces.space import Candidate, Space, own_variants
from ..spaces.variant import Variant
from .builder import Builder
from .plan import Resolved

# One for each family of instructions. The card that will tune need not be in this host.
CARDS = (
    Gpu("H100", 90, 132, 232448),
    Gpu("B200", 100, 148, 232448),
    Gpu("RTX PRO 6000", 120, 188, 101376),
    Gpu("L40S", 89, 142, 101376),
    Gpu("A100", 80, 108, 166912),
)


def require_compiling(files: Sequence[Path], but: Collection[tuple[str, str]] = ()) -> None:
    """A search can do without a config that fails, so a variant is refused only if all of a sample do.

    `but` has the operation and name of each variant to leave out.
    """
    with Builder() as builder:
        for space, variant in own_variants(files):
            if (space.op.name, variant.name) in but:
                continue
            _require_arguments(space, variant)
            errors = (builder.compile_error(space, *one) for one in _sample(space, variant))
            if (first := next(errors, None)) and all(errors):
                raise UserError(f"{variant.place} does not compile: {first}\n  Correct its template.")


def _require_arguments(space: Space, variant: Variant) -> None:
    """Resolves one config for each launch, because those that are compiled may not have them all."""
    for when in {variant.expression(launch.when): None for launch in variant.entry.launches}:
        having = (
            Resolved(variant, candidate, form, gpu.arch)
            for gpu, form in itertools.product(CARDS, space.op.forms)
            for candidate in space.fitting(variant, form, gpu)
            if when.may_hold({**space.op.facts(form), **candidate.config, "gpu.arch": gpu.arch})
        )
        next(having, None)


def _sample(space: Space, variant: Variant) -> Iterator[tuple[Candidate, Shape, int]]:
    """For each card, the first, middle and last of the configs that suit it in the first form that has any."""
    for gpu in CARDS:
        fitting = ((form, space.fitting(variant, form, gpu)) for form in space.op.forms)
        for form, candidates in itertools.islice((one for one in fitting if one[1]), 1):
            yield from ((candidates[i], form, gpu.arch) for i in sorted({0, len(candidates) // 2, len(candidates) - 1}))
