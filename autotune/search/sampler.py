"""Chooses the next candidate: neighbours' winners first, then Optuna's TPE, snapped to the feasible set."""

from collections.abc import Iterable, Sequence

import numpy as np
import optuna

from ..spaces.space import Candidate
from .study import Outcome

STARTUP_TRIALS = 16


class Sampler:
    """Never proposes a candidate twice. TPE sees each knob as the position of its value among the feasible ones."""

    def __init__(self, feasible: Sequence[Candidate], seed: int, warm_starts: Iterable[Candidate] = ()) -> None:
        self._random = np.random.default_rng(seed)
        self._untried: dict[str, dict[Candidate, None]] = {}
        values: dict[str, set[int]] = {}
        for candidate in feasible:
            self._untried.setdefault(candidate.variant, {})[candidate] = None
            for knob, value in candidate.settings:
                values.setdefault(f"{candidate.variant}.{knob}", set()).add(value)
        self._values = {name: sorted(found) for name, found in values.items()}
        self._variants = list(self._untried)
        self._warm = [candidate for candidate in dict.fromkeys(warm_starts) if candidate.variant in self._untried]
        self._model = optuna.create_study(
            sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=STARTUP_TRIALS)
        )

    def propose(self) -> Candidate | None:
        return None

    def learn(self, candidate: Candidate, outcome: Outcome) -> None:
        pass
