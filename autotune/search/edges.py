"""Measures which kernel serves the sizes between two searched rows.

Rounding up would give them all to the upper row's kernel. Where the lower row's or the vendor's is faster, the last
size at which it is becomes a row of its own, so dispatch needs no rule but rounding up.
"""

import bisect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

from ..tables.format import Result

MARGIN = 0.01  # an edge adds a row, so it has to be worth more than a tie
WORTH_A_RETURN = 0.07  # to take sizes back from the vendor adds two rows, and a near tie would add them at every size
MOST_STEPS = 32
MOST_SCANNED = 512  # sizes of one row; a wider range is sampled


def _kernel(row: Result) -> tuple[str, dict[str, int]]:
    return row.variant, row.config


def find_edges(axis: str, step: int, first: int, upper: Result, decide: Callable[[int], Result | None]) -> list[Result]:
    """The extra rows from size `first` up to `upper`. `decide(size)` holds a play-off there."""
    last = int(upper.shape[axis])
    step *= -(-(last - first + 1) // (step * MOST_STEPS))
    winners = {last: upper}

    def measure(size: int) -> Result:
        if size not in winners:
            winners[size] = decide(size) or upper
        return winners[size]

    def halve(low: int, high: int) -> None:
        between = range(low - low % step + step, high, step)
        if _kernel(measure(low)) != _kernel(measure(high)) and between:
            middle = between[(len(between) - 1) // 2]
            halve(low, middle)
            halve(middle, high)

    halve(first, last)
    return changes([winners[size] for size in sorted(winners)])


def handovers(sizes: range, ours_above: bool, is_within: Callable[[int, float], bool]) -> list[tuple[int, bool]]:
    """Each size at which our kernel and the vendor's change places, from the top down, and whether ours then serves.

    A vendor changes kernels from one size to the next, so bisection can miss its good sizes, and each is tried.
    `is_within(size, lag)` tells whether ours is at most that share slower there.
    """
    stride = 1 << (len(sizes) // MOST_SCANNED).bit_length()
    tried = [size for size in sizes if size % stride == 0 or size == sizes.start]
    found, ours = [], ours_above
    for above, size in itertools.pairwise([sizes.stop, *reversed(tried)]):
        if ours != is_within(size, MARGIN / 2 if ours else -WORTH_A_RETURN):
            skipped = range(size + 1, above) if ours else ()
            ours = not ours
            found.append((size + bisect.bisect(skipped, False, key=lambda at: is_within(at, MARGIN / 2)), ours))
    return found


def changes(rows: Sequence[Result]) -> list[Result]:
    """Those whose kernel differs from the next one's. Where a play-off had no winner, the last row stands in."""
    last = (row for row, following in itertools.pairwise(rows) if _kernel(row) != _kernel(following))
    return [replace(row, edge=True) for row in last if row is not rows[-1]]
