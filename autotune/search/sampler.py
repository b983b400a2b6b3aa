"""Chooses the next candidate: neighbours' winners first, then Optuna's TPE, snapped to the feasible set."""

from collections.abc import Iterable, Sequence

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.trial import create_trial

from ..measure.reports import Failure
from ..spaces.space import Candidate
from .study import Outcome

STARTUP_TRIALS = 16
FAILED_US = 1e9  # TPE only ranks, so any time that loses will do


class Sampler:
    """Never proposes a candidate twice. TPE sees each knob as the position of its value among the feasible ones."""

    def __init__(self, feasible: Sequence[Candidate], seed: int, warm_starts: Iterable[Candidate] = ()) -> None:
        self._random = np.random.default_rng(seed)
        self._untried: dict[str, dict[Candidate, None]] = {}
        values: dict[tuple[str, str], set[int]] = {}
        for candidate in feasible:
            self._untried.setdefault(candidate.variant, {})[candidate] = None
            for knob, value in candidate.settings:
                values.setdefault((candidate.variant, knob), set()).add(value)
        self._values = {name: sorted(found) for name, found in values.items()}
        self._variants = CategoricalDistribution(list(self._untried) or [""])
        self._warm = list(dict.fromkeys(warm_starts))
        self._model = optuna.create_study(
            sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=STARTUP_TRIALS)
        )

    def propose(self) -> Candidate | None:
        """None once every candidate has been proposed or learnt."""
        while self._warm:
            start = self._warm.pop(0)
            if self._untried.get(start.variant):
                return self._take(start.variant, self._position(start))
        left = [variant for variant, untried in self._untried.items() if untried]
        if not left:
            return None
        trial = self._model.ask({"variant": self._variants})
        variant = trial.params["variant"]
        variant = variant if variant in left else left[self._random.integers(len(left))]
        knobs = self._knobs(variant).items()
        return self._take(variant, [trial.suggest_int(name, 0, int(span.high)) for name, span in knobs])

    def learn(self, candidate: Candidate, outcome: Outcome) -> None:
        if candidate.variant not in self._untried:
            return
        self._untried[candidate.variant].pop(candidate, None)
        knobs = self._knobs(candidate.variant)
        distributions: dict[str, BaseDistribution] = {"variant": self._variants, **knobs}
        params = {"variant": candidate.variant, **dict(zip(knobs, self._position(candidate), strict=True))}
        value = FAILED_US if isinstance(outcome, Failure) else outcome
        self._model.add_trial(create_trial(params=params, distributions=distributions, value=value))

    def _knobs(self, variant: str) -> dict[str, IntDistribution]:
        own = ((knob, values) for (owner, knob), values in self._values.items() if owner == variant)
        return {f"{variant}.{knob}": IntDistribution(0, len(values) - 1) for knob, values in own}

    def _position(self, candidate: Candidate) -> list[int]:
        lists = ((self._values[candidate.variant, knob], value) for knob, value in candidate.settings)
        return [min(range(len(values)), key=lambda i: abs(values[i] - value)) for values, value in lists]

    def _take(self, variant: str, position: Sequence[int]) -> Candidate:
        untried = list(self._untried[variant])
        distances = np.abs(np.array([self._position(c) for c in untried]) - position).sum(axis=1)
        nearest = untried[int(np.argmin(distances + self._random.random(len(untried)) / 2))]
        del self._untried[variant][nearest]
        return nearest
