"""The bisection and the scan between two rows, on made-up time curves."""

import pytest

from autotune.search.edges import find_edges, handovers
from autotune.tables.format import Result


def edges_of(curves, first, last):
    """The edges as (m, kernel), and the sizes at which a play-off was held."""
    asked = []

    def best(m):
        name = min(curves, key=lambda name: curves[name](m))
        backend = "vendor" if name == "cublas" else "cuda"
        return Result({"m": m}, name, backend, {}, curves[name](m), curves["cublas"](m), 0)

    def decide(m):
        asked.append(m)
        return best(m)

    return [(row.shape["m"], row.variant) for row in find_edges("m", 8, first, best(last), decide)], asked


def test_one_play_off_settles_a_range_that_one_kernel_clearly_wins():
    assert edges_of({"ours": lambda m: 10, "cublas": lambda m: 20}, 129, 256) == ([], [129])


def test_a_range_of_one_size_needs_no_play_off():
    assert edges_of({"ours": lambda m: 10, "cublas": lambda m: 20}, 1, 1) == ([], [])


def test_a_crossover_between_our_kernels_is_found_to_the_step():
    edges, asked = edges_of({"small": lambda m: m, "large": lambda m: 203, "cublas": lambda m: 999}, 129, 256)

    assert edges == [(200, "small")]
    assert len(asked) <= 5


def handovers_of(ours, vendor, sizes, ours_above=True):
    """The handovers, and the sizes that were timed."""
    asked = []

    def is_within(m, lag):
        asked.append(m)
        return ours(m) / vendor(m) - 1 <= lag

    return handovers(sizes, ours_above, is_within), asked


@pytest.mark.parametrize("crossover", [1025, 1026, 1500, 9001, 16383])
def test_the_vendor_keeps_every_size_at_which_it_is_faster_in_a_range_that_is_sampled(crossover):
    found, asked = handovers_of(lambda m: 10, lambda m: 9 if m <= crossover else 11, range(1025, 16384))

    assert found == [(crossover, False)]
    assert len(asked) == len(set(asked)) <= 512


def test_a_stretch_in_the_middle_goes_to_the_vendor_though_we_win_at_both_ends():
    found, asked = handovers_of(lambda m: 10 if m <= 160 else 20, lambda m: 12 if m <= 197 else 25, range(129, 256))

    assert found == [(197, False), (160, True)]
    assert sorted(asked) == list(range(129, 256))


def test_a_near_tie_does_not_add_a_row_at_every_size():
    found, _ = handovers_of(lambda m: 10, lambda m: 10.3 if m % 2 else 9.7, range(1, 64))

    assert found == [(62, False)]
