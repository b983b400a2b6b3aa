"""Chooses the next candidate: neighbours' winners first, then TPE and a Gaussian process by turns."""

import itertools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from ..measure.reports import Failure
from ..spaces.space import Candidate
from .study import Outcome
from .surrogate import Surrogate
from .tpe import Tpe

TURNS = ("tpe", "surrogate", "surrogate")  # chosen with benchmarks/replay_search.py
LEAST_KNOWN = 3  # trials, before the surrogate has its turns
FAILED_US = 1e9


class Sampler:
    """Never proposes a candidate twice. `traits` has each feasible candidate's knobs and derived values."""

    def __init__(
        self,
        traits: Mapping[Candidate, Mapping[str, int]],
        seed: int,
        warm_starts: Iterable[Candidate] = (),
        turns: Sequence[str] = TURNS,
    ) -> None:
        self._candidates = candidates = list(traits)
        self._positions = {candidate: position for position, candidate in enumerate(candidates)}
        self._untried = np.ones(len(candidates), bool)
        self._tpe = Tpe(candidates, seed)
        self._surrogate = Surrogate([candidate.variant for candidate in candidates], list(traits.values()))
        self._warm, self._turns, self._known = iter(dict.fromkeys(warm_starts)), itertools.cycle(turns), 0

    def propose(self) -> Candidate | None:
        """None once every candidate has been proposed or learnt."""
        if not self._untried.any():
            return None
        snapped = (self._tpe.snap(start, self._untried) for start in self._warm)
        position = next((found for found in snapped if found is not None), None)
        if position is None:
            informed = next(self._turns) == "surrogate" and self._known >= LEAST_KNOWN
            position = (self._surrogate if informed else self._tpe).suggest(self._untried)
        self._untried[position] = False
        return self._candidates[position]

    def learn(self, candidate: Candidate, outcome: Outcome) -> None:
        if (position := self._positions.get(candidate)) is not None:
            self._untried[position] = False
            self._known += 1
            for model in (self._tpe, self._surrogate):
                model.learn(position, FAILED_US if isinstance(outcome, Failure) else outcome)
