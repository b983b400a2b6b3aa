"""What the sampler promises, and how well it searches a sweep that was recorded on an H100."""

from pathlib import Path

import pytest

from autotune.measure.reports import Failure
from autotune.search.sampler import Sampler
from autotune.spaces.space import Candidate
from benchmarks.replay_search import read_sweep, successes

SWEEP = Path(__file__).parents[2] / "benchmarks" / "sweeps" / "h100-sxm.jsonl"


def tiled(tile, stages=2):
    return Candidate("tiled", (("tile", tile), ("stages", stages)))


FEASIBLE = [Candidate("plain", ()), *(tiled(tile, stages) for tile in (8, 16, 32, 64, 128) for stages in range(2, 8))]
TRAITS = {candidate: candidate.config for candidate in FEASIBLE}


def drain(sampler, outcome):
    proposed = []
    while candidate := sampler.propose():
        sampler.learn(candidate, outcome(candidate))
        proposed.append(candidate)
    return proposed


@pytest.mark.parametrize("outcome", [lambda c: 1.0 + len(str(c)), lambda _: 5.0, lambda _: Failure("wrong")])
def test_each_candidate_is_proposed_once_and_none_that_is_known(outcome):
    sampler = Sampler(TRAITS, seed=0)
    sampler.learn(FEASIBLE[3], 2.0)
    sampler.learn(tiled(999), 1.0)
    assert sorted(drain(sampler, outcome)) == sorted({*FEASIBLE} - {FEASIBLE[3]})


def test_warm_starts_come_first_snapped_to_the_feasible_set():
    sampler = Sampler(TRAITS, seed=0, warm_starts=[tiled(64, 3), Candidate("gone", ()), tiled(256, 9)])
    assert [sampler.propose(), sampler.propose()] == [tiled(64, 3), tiled(128, 7)]


def test_the_seed_decides_the_order():
    first, again, other = (drain(Sampler(TRAITS, seed), lambda c: 1.0 + len(str(c))) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("candidates", [[], FEASIBLE[:1], [Candidate(name, ()) for name in "abcdefg"]])
def test_a_space_with_nothing_to_model_is_still_searched(candidates):
    assert sorted(drain(Sampler({c: {} for c in candidates}, seed=0), lambda _: 1.0)) == candidates


def test_it_finds_the_best_of_a_hard_shape_where_random_search_does_not():
    [hard] = (sweep for sweep in read_sweep(SWEEP) if (sweep[0]["m"], sweep[0]["n"]) == (128, 576))
    assert successes("tilefit", *hard, warm=[]) >= 9
    assert successes("random", *hard, warm=[]) <= 5
