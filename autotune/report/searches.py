"""What the trials behind a table say: how soon each search found its best, and which knobs set the time."""

import itertools
import math
import statistics
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ..measure.reports import Failure
from ..search.study import Trial
from ..tables.format import Result

LEAST_TRIALS = 8  # of a variant in one search, for its knobs to be judged there


class Knob(NamedTuple):
    variant: str
    name: str
    wins: list[tuple[int, int]]  # each value, and the searched rows that have it
    share: float | None  # of the variance in the trials' log times, as a mean over the searches


def progress(trials: Sequence[Trial]) -> list[float]:
    """After each trial, the best time so far over the final one. It is infinite until one has passed."""
    times = (math.inf if isinstance(trial.outcome, Failure) else trial.outcome for trial in trials)
    bests = list(itertools.accumulate(times, min))
    return [best / bests[-1] for best in bests] if bests and bests[-1] < math.inf else []


def knobs(rows: Sequence[Result], searches: Sequence[Sequence[Trial]]) -> list[Knob]:
    """By variant, and then the weightiest first."""
    wins: dict[tuple[str, str], Counter[int]] = {}
    for row in rows:
        for name, value in row.config.items() if not row.edge else ():
            wins.setdefault((row.variant, name), Counter())[value] += 1
    tried = {(trial.variant, name) for trials in searches for trial in trials for name in trial.config}
    found = []
    for variant, name in wins.keys() | tried:
        shares = [share for trials in searches if (share := _explained(trials, variant, name)) is not None]
        counts = sorted(wins.get((variant, name), Counter()).items())
        found.append(Knob(variant, name, counts, max(statistics.fmean(shares), 0) if shares else None))
    return sorted(found, key=lambda knob: (knob.variant, -(knob.share or 0), knob.name))


def _explained(trials: Sequence[Trial], variant: str, knob: str) -> float | None:
    """Epsilon squared: the share of the variance between the knob's values, less what chance would put there."""
    groups: dict[int, list[float]] = {}
    for name, config, outcome in trials:
        if name == variant and knob in config and not isinstance(outcome, Failure):
            groups.setdefault(config[knob], []).append(math.log(outcome))
    times = list(itertools.chain(*groups.values()))
    if len(times) < max(LEAST_TRIALS, 2 * len(groups)) or len(groups) < 2 or len(set(times)) < 2:
        return None
    within = sum(len(group) * statistics.pvariance(group) for group in groups.values()) / (len(times) - len(groups))
    return 1 - within / statistics.variance(times)
