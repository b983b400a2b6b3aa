"""Measures which kernel serves the sizes between two searched rows.

Rounding up would give them all to the upper row's kernel. Where the lower row's or the vendor's is faster, the last
size at which it is becomes a row of its own, so dispatch needs no rule but rounding up.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

from ..tables.format import Result

MARGIN = 0.01  # an edge adds a row, so it has to be worth more than a tie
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

    def bisect(low: int, high: int) -> None:
        below, above = measure(low), measure(high)
        same = _kernel(below) == _kernel(above)
        # Times mostly grow with the size, so a kernel that beats the baseline from below beats it all the way.
        safe = above.backend == "vendor" or above.time_us <= below.baseline_us
        between = range(low - low % step + step, high, step)
        if not (between or same or safe):  # a whole step would give `above` sizes at which the baseline is faster
            between = range(low + 1, high)
        if between and not (same and safe):
            middle = between[(len(between) - 1) // 2]
            bisect(low, middle)
            bisect(middle, high)

    bisect(first, last)
    return _edges([winners[size] for size in sorted(winners)])


def _scanned(low: int, high: int) -> range:
    """Every size from `low` to just below `high`, or in a wide range the multiples of a power of two."""
    stride = 1 << ((high - low) // MOST_SCANNED).bit_length()
    return range(low + -low % stride, high, stride)


def cede_to_vendor(
    axis: str,
    first: int,
    rows: Sequence[Result],
    vendor_win: Callable[[Result, int], Result | None],
    timed_at: Callable[[Result, int], Result | None],
) -> list[Result]:
    """The edges below the last of `rows`, once no kernel keeps a size at which the vendor's is faster.

    A vendor changes kernels from one size to the next, so bisection can miss its good sizes, and each is tried.
    `vendor_win(row, size)` is the vendor's row if it beats that row's kernel there.
    """
    kept: list[Result | None] = []
    for low, row in zip([first, *(int(row.shape[axis]) + 1 for row in rows)], rows, strict=False):
        sizes = _scanned(low, int(row.shape[axis])) if row.backend != "vendor" else range(0)
        if top := next(filter(None, (vendor_win(row, size) for size in reversed(sizes))), None):
            bottom = next(size for size in sizes if size == top.shape[axis] or vendor_win(row, size))
            kept += [timed_at(row, bottom - sizes.step) if bottom > sizes.start else None, top]
        kept.append(row)
    return _edges(list(filter(None, kept)))


def _edges(rows: Sequence[Result]) -> list[Result]:
    """Those whose kernel differs from the next one's. Where a play-off had no winner, the last row stands in."""
    changes = (row for row, following in itertools.pairwise(rows) if _kernel(row) != _kernel(following))
    return [replace(row, edge=True) for row in changes if row is not rows[-1]]
