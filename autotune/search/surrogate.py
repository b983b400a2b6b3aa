"""A Gaussian process over the feasible candidates.

It sees a variant's derived values as well as its knobs. Speed follows such things as the block count and the bytes in
flight, which no single knob shows.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

LENGTH_SCALE = 2.0  # in standard deviations of a trait
NOISE = 0.03  # of the variance of the scores
OPTIMISM = 2.0  # standard deviations
NEAR_BEST = 0.03  # a score is log(this + the share by which a time is behind), so the leaders stand apart
MOST_BEHIND = 2.0  # what a failure counts as


class Surrogate:
    """Names candidates by position. A trait that a variant lacks counts as average."""

    def __init__(self, variants: Sequence[str], traits: Sequence[Mapping[str, int]]) -> None:
        names = [name for name in sorted(set().union(*traits)) if len({abs(t[name]) for t in traits if name in t}) > 1]
        sizes = np.array([[math.log(1 + abs(own.get(name, math.nan))) for name in names] for own in traits])
        self._points = np.nan_to_num((sizes - np.nanmean(sizes, 0)) / np.nanstd(sizes, 0)) if names else sizes
        self._variants = np.array(variants)
        self._similarities: dict[int, NDArray[np.float64]] = {}
        self._times: dict[int, float] = {}

    def learn(self, position: int, time_us: float) -> None:
        self._times[position] = time_us

    def suggest(self, untried: NDArray[np.bool_]) -> int:
        """The best optimistic guess. Trials that are still running lower the doubt near them, so a batch spreads."""
        times = np.array(list(self._times.values()))
        scores = np.log(NEAR_BEST + np.minimum(times / times.min() - 1, MOST_BEHIND))
        scores = (scores - scores.mean()) / (scores.std() or 1)
        to_all, among = self._covariances(list(self._times))
        mean = np.linalg.solve(among, scores) @ to_all
        to_all, among = self._covariances(np.flatnonzero(~untried).tolist())
        doubt = np.sqrt(np.maximum(1 - (to_all * (np.linalg.inv(among) @ to_all)).sum(0), 0))
        return int(np.where(untried, mean - OPTIMISM * doubt, np.inf).argmin())

    def _covariances(self, positions: list[int]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Of `positions` with every candidate, and with each other."""
        for i in set(positions) - self._similarities.keys():
            apart = np.square(self._points - self._points[i]).sum(1) / max(self._points.shape[1], 1)
            distance = np.sqrt(3 * (apart + (self._variants != self._variants[i]))) / LENGTH_SCALE
            self._similarities[i] = (1 + distance) * np.exp(-distance)  # Matern 3/2
        to_all = np.array([self._similarities[i] for i in positions])
        return to_all, to_all[:, positions] + NOISE * np.eye(len(positions))
