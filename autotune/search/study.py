"""One shape's trials, kept in an Optuna journal file so that a run can resume."""

import ast
import fcntl
import functools
import json
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import optuna
from optuna.distributions import CategoricalDistribution
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import FrozenTrial, TrialState, create_trial

from ..codegen.recipe import compiler_identity
from ..codegen.render import template_digest
from ..errors import UserError
from ..files import digest, writing
from ..measure.reports import Failure
from ..ops import OWN
from ..paths import PACKAGE, TEMPLATES, cache_folder
from ..runtime.selection import Gpu
from ..runtime.signature import Shape
from ..spaces.space import Candidate, Space
from ..tables.format import slug

Outcome = float | Failure

# What launches, judges and times a trial.
_APPARATUS = (
    TEMPLATES / "dispatch/plan.py.j2",
    *(PACKAGE / name for name in ("runtime/launcher.py", "runtime/site.py", "runtime/tensor_map.py")),
    *(PACKAGE / name for name in ("measure/gate.py", "measure/timer.py", "measure/on_gpu.py")),
)
_STATE = re.compile(r"([\w.+-]{1,240})\.trials(\d{1,9})", re.ASCII)

optuna.logging.set_verbosity(optuna.logging.WARNING)


class JournalLock:
    """Optuna's own lock is a file that outlives a killed holder. This one does not, and cuts off a torn last line."""

    def __init__(self, journal: Path) -> None:
        self._journal = journal

    def acquire(self) -> bool:
        self._file = self._journal.open("a+b")
        fcntl.flock(self._file, fcntl.LOCK_EX)
        size = self._file.seek(0, os.SEEK_END)
        if size and os.pread(self._file.fileno(), 1, size - 1) != b"\n":
            self._file.truncate(os.pread(self._file.fileno(), size, 0).rfind(b"\n") + 1)
        return True

    def release(self) -> None:
        self._file.close()


@functools.cache
def problem_sources(op: str) -> list[Path]:
    """The module that makes an operation's inputs and answer, and the project's modules that it draws on."""
    found = [PACKAGE / "ops" / ("own_problem.py" if op in OWN else f"{op}/problem.py")]
    for path in found:
        for node in ast.parse(path.read_bytes()).body:
            if isinstance(node, ast.ImportFrom) and node.level:
                source = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
                files = (place.with_suffix(".py") for place in (source, *(source / name.name for name in node.names)))
                found += [file for file in files if file.is_file() and file not in found]
    return found


def space_digest(space: Space) -> str:
    """Changes with anything that could change a trial's outcome."""
    parts = [path.read_text(encoding="utf-8") for path in (*_APPARATUS, *problem_sources(space.op.name))]
    parts += [space.op.file.text] if space.op.file else []
    for variant in space.searched:
        parts += [variant.name, repr(variant.entry), template_digest(variant), compiler_identity(variant.backend)]
    return digest(*parts)


def study_name(space: Space, shape: Shape, gpu: Gpu, software: Mapping[str, str]) -> str:
    sizes = ".".join(f"{name}{value}" if isinstance(value, int) else value for name, value in shape.items())
    return f"{slug(gpu)}.{space.op.name}.{sizes}.{digest(space_digest(space), json.dumps([gpu, software]))}"


class Trial(NamedTuple):
    variant: str
    config: dict[str, int]
    outcome: Outcome


def _journal(name: str) -> Path:
    return cache_folder() / "studies" / f"{name}.journal"


def read_trials(study: optuna.Study) -> list[Trial]:
    def read(trial: FrozenTrial) -> Trial:
        config = {param.partition(".")[2]: value for param, value in trial.params.items() if param != "variant"}
        outcome = Failure(trial.user_attrs["reason"]) if trial.value is None else trial.value
        return Trial(trial.params["variant"], config, outcome)

    return list(map(read, study.get_trials(deepcopy=False)))


def _open(name: str) -> tuple[optuna.Study, list[Trial]]:
    journal = _journal(name)
    try:
        storage = JournalStorage(JournalFileBackend(str(journal), JournalLock(journal)))  # type: ignore[arg-type]
        if storage.get_all_studies():
            study = optuna.load_study(storage=storage, study_name=name)
        else:
            study = optuna.create_study(storage=storage, study_name=name, load_if_exists=True)
        return study, read_trials(study)
    except (ValueError, LookupError, TypeError, AssertionError):
        raise UserError(f"{journal} is damaged. Delete it, and this shape's search starts afresh.") from None


def trial_count(state: str) -> int:
    """How many trials a row was decided on. `state` is its `study`."""
    return int(found[2]) if (found := _STATE.fullmatch(state)) else 0


def trials_behind(state: str) -> list[Trial]:
    """Those that a row was decided on, in order, if this cache has them. `state` is the row's `study`."""
    found = _STATE.fullmatch(state)
    return _open(found[1])[1][: int(found[2])] if found and _journal(found[1]).is_file() else []


class Study:
    """A trial is written once, when it ends, so a kill leaves none half-done."""

    def __init__(self, space: Space, name: str) -> None:
        self.name, self._space = name, space
        _journal(name).parent.mkdir(parents=True, exist_ok=True)
        with writing(_journal(name)):
            self._study, trials = _open(name)
        self.outcomes = {space.candidate(variant, config): outcome for variant, config, outcome in trials}

    @property
    def state(self) -> str:
        """The name and how far the search has got. A row that carries it was decided on all of these trials."""
        return f"{self.name}.trials{len(self.outcomes)}"

    def record(self, candidate: Candidate, outcome: Outcome) -> None:
        with writing(_journal(self.name)):
            self._study.add_trial(self.as_optuna(candidate, outcome))
        self.outcomes[candidate] = outcome

    def as_optuna(self, candidate: Candidate, outcome: Outcome) -> FrozenTrial:
        knobs = self._space.variants[candidate.variant].entry.knobs
        params = {"variant": candidate.variant} | {f"{candidate.variant}.{k}": v for k, v in candidate.settings}
        choices = {"variant": CategoricalDistribution([variant.name for variant in self._space.searched])}
        choices |= {f"{candidate.variant}.{knob}": CategoricalDistribution(values) for knob, values in knobs.items()}
        common: dict[str, Any] = {"params": params, "distributions": choices}
        if isinstance(outcome, Failure):
            return create_trial(state=TrialState.FAIL, user_attrs=outcome._asdict(), **common)
        return create_trial(value=outcome, **common)

    def ranking(self) -> list[Candidate]:
        """Those that passed, fastest first."""
        times = self.times()
        return sorted(times, key=times.__getitem__)

    def best_us(self) -> float:
        return min(self.times().values(), default=math.inf)

    def times(self) -> dict[Candidate, float]:
        return {candidate: time for candidate, time in self.outcomes.items() if not isinstance(time, Failure)}
