"""Optuna's TPE, with each suggestion snapped to the nearest untried feasible candidate."""

from collections.abc import Sequence

import numpy as np
import optuna
from numpy.typing import NDArray
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.trial import TrialState, create_trial

from ..spaces.space import Candidate

STARTUP_TRIALS = 16


class Lattice:
    """One variant's feasible configs as points. A knob's coordinate is the position of its value among theirs."""

    def __init__(self, candidates: Sequence[Candidate], variant: str) -> None:
        self.members = np.flatnonzero([candidate.variant == variant for candidate in candidates])
        configs = [candidates[i].config for i in self.members]
        self._values = {knob: sorted({config[knob] for config in configs}) for knob in configs[0]}
        self._points = np.array([self.point(candidates[i]) for i in self.members])
        self.axes = {f"{variant}.{knob}": IntDistribution(0, len(values) - 1) for knob, values in self._values.items()}

    def point(self, candidate: Candidate) -> list[int]:
        return [int(np.abs(np.subtract(self._values[knob], value)).argmin()) for knob, value in candidate.settings]

    def nearest(self, point: Sequence[int], untried: NDArray[np.bool_], random: np.random.Generator) -> int:
        distances = np.abs(self._points - point).sum(axis=1) + random.random(len(self.members))  # chance breaks ties
        return int(self.members[np.where(untried[self.members], distances, np.inf).argmin()])


class Tpe:
    """Names candidates by position. Its Optuna study is a model in memory; the journal is the record."""

    def __init__(self, candidates: Sequence[Candidate], seed: int) -> None:
        variants = list(dict.fromkeys(candidate.variant for candidate in candidates))
        self._candidates, self._random = candidates, np.random.default_rng(seed)
        self._lattices = {variant: Lattice(candidates, variant) for variant in variants}
        self._variants = CategoricalDistribution(variants or [""])
        sampler = optuna.samplers.TPESampler(
            seed=seed, n_startup_trials=STARTUP_TRIALS, multivariate=True, constant_liar=True
        )
        self._study = optuna.create_study(sampler=sampler)

    def snap(self, candidate: Candidate, untried: NDArray[np.bool_]) -> int | None:
        """The nearest untried config of the same variant, if there is one."""
        lattice = self._lattices.get(candidate.variant)
        if lattice and untried[lattice.members].any():
            return lattice.nearest(lattice.point(candidate), untried, self._random)
        return None

    def suggest(self, untried: NDArray[np.bool_]) -> int:
        trial = self._study.ask({"variant": self._variants})
        lattice = self._lattices[trial.params["variant"]]
        if not untried[lattice.members].any():
            lattice = self._lattices[self._candidates[self._random.choice(np.flatnonzero(untried))].variant]
        point = [trial.suggest_int(name, 0, axis.high) for name, axis in lattice.axes.items()]
        self._study.tell(trial, state=TrialState.FAIL)  # it learns the snapped point, not this one
        return lattice.nearest(point, untried, self._random)

    def learn(self, position: int, time_us: float) -> None:
        candidate = self._candidates[position]
        lattice = self._lattices[candidate.variant]
        axes: dict[str, BaseDistribution] = {"variant": self._variants, **lattice.axes}
        params = dict(zip(axes, [candidate.variant, *lattice.point(candidate)], strict=True))
        self._study.add_trial(create_trial(params=params, distributions=axes, value=time_us))
