"""Which shapes a run tunes, and in what order."""

import itertools
from collections.abc import Sequence

from ..ops import Operation, Scope
from ..ops.typical_lengths import LENGTHS
from ..runtime.signature import Shape, describe


def planned_shapes(op: Operation, wanted: Sequence[Shape], scope: Scope) -> list[Shape]:
    """Fills in the sizes that were not given. An axis that was given also gets its top, which larger calls clamp to.

    Of several axes the first gets none: a call above it does better on the nearest rows that suit its other sizes.
    """
    axes, shapes, stems = op.signature.axes, list[Shape](), dict[str, Shape]()
    for given in wanted:
        whole = [given] if op.is_whole(given) else op.usual_shapes(given, scope)
        shapes += whole
        for shape, axis in itertools.product(whole, given.keys() & (axes[1:] or axes)):
            stem = {name: value for name, value in shape.items() if name not in axes[axes.index(axis) :]}
            stems[describe(stem)] = stem
    return op.distinct([*shapes, *(op.usual_shapes(stem, scope)[-1] for stem in stems.values())])


def timed_on(op: Operation, shapes: Sequence[Shape], lengths: str | None) -> list[Shape]:
    """Gives a user's typical lengths to the rows for any length."""
    return [{**shape, LENGTHS: lengths} if lengths and op.takes_any_length(shape) else shape for shape in shapes]


def tops_first(op: Operation, shapes: Sequence[Shape], axes: Sequence[str]) -> list[Shape]:
    """On each axis in turn: the top, then the others from the bottom up."""
    if not axes:
        return list(shapes)
    *others, top = sorted({op.sizes(shape)[axes[0]] for shape in shapes})
    groups = ([shape for shape in shapes if op.sizes(shape)[axes[0]] == size] for size in (top, *others))
    return [shape for group in groups for shape in tops_first(op, group, axes[1:])]


def tops_above(op: Operation, ordered: Sequence[Shape]) -> list[list[Shape]]:
    """For each of what `tops_first` gave, the rows that must exist before it, or larger calls would clamp to it."""
    firsts, found = dict[tuple[int, ...], Shape](), []
    for shape in ordered:
        sizes = tuple(op.sizes(shape).values())
        tops = (firsts.setdefault(sizes[:length], shape) for length in range(len(sizes)))
        found.append([top for top in tops if top is not shape])
    return found
