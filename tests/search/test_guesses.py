"""The kernels that are tried first at a call that has had no trial."""

import pytest

from autotune.search.guesses import best_estimated, most_like
from autotune.spaces.space import Candidate
from tests.covering import space_of
from tests.samples import H100


def kernel(variant, **knobs):
    return Candidate(variant, tuple(knobs.items()))


def test_the_most_like_has_the_same_variant_and_the_nearest_knobs():
    pool = [kernel("a", tile=256, pair=1), kernel("a", tile=96, pair=1), kernel("a", tile=64, pair=0)]
    assert most_like(kernel("a", tile=64, pair=1), [*pool, kernel("b", tile=64, pair=1)]) == pool[1]
    assert most_like(kernel("c", tile=64), pool) is None


def test_each_of_the_least_estimates_gets_one_kernel_which_takes_after_the_winner():
    traits = {kernel("a", tile=tile, pair=pair): {"estimate": -tile} for tile in range(5) for pair in (0, 1)}
    traits[kernel("b", tile=9)] = {}
    winners = kernel("b", tile=9), kernel("a", tile=0, pair=1), kernel("a", tile=4, pair=0)
    assert list(best_estimated(traits, winners)) == [kernel("a", tile=tile, pair=1) for tile in (4, 3, 2)]


@pytest.mark.parametrize(
    ("op", "m", "n", "k", "tile"),
    [
        ("fp8_block_gemm", 512, 2112, 7168, (128, 64)),
        ("fp8_block_gemm", 1986, 16384, 512, (128, 192)),
        ("qkv_a_gemm", 256, 2112, 7168, (64, 64)),
        ("qkv_a_gemm", 619, 2624, 6144, (112, 128)),
    ],
)
def test_the_tile_that_won_a_search_on_an_h100_is_among_the_best_estimated(op, m, n, k, tile):
    space = space_of(op)
    shape = space.op.checked_shape({"m": m, "n": n, "k": k}, op)
    traits = {one: space.traits(one, shape, H100) for one in space.feasible(shape, H100)}
    assert tile in {(one.config["tile_m"], one.config["tile_n"]) for one in best_estimated(traits, [])}


@pytest.mark.parametrize("m", [33, 65, 70, 129, 260])
@pytest.mark.parametrize(("n", "k"), [(16384, 2048), (32768, 512), (7168, 16384), (1536, 1536)])
def test_a_few_tokens_past_a_tile_are_still_offered_the_persistent_fp8_kernel(m, n, k):
    space = space_of("fp8_block_gemm")
    shape = space.op.checked_shape({"m": m, "n": n, "k": k}, "a test")
    assert "persistent" in {one.variant for one in space.feasible(shape, H100)}
