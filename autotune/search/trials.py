"""Runs one shape's trials. Several are compiling while the GPU measures one."""

import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait

from ..codegen.builder import Builder
from ..codegen.kernel import Kernel
from ..codegen.recipe import CompileError
from ..measure.reports import Failure
from ..measure.worker import Worker
from ..runtime.signature import Shape
from ..spaces.space import Candidate, Space
from .sampler import Sampler
from .study import Outcome, Study

IN_FLIGHT = 12  # more would keep more cores busy, but each proposal would know less


class OutOfTime(Exception):
    """The time limit has passed. All that was finished is saved."""


def check_time(deadline: float) -> None:
    if time.monotonic() > deadline:
        raise OutOfTime


def run_trials(
    space: Space,
    shape: Shape,
    study: Study,
    sampler: Sampler,
    budget: int,
    builder: Builder,
    worker: Worker,
    deadline: float,
    say: Callable[[str], None],
) -> None:
    """Goes on until the study holds `budget` trials, or every candidate has had one."""
    building: dict[Future[Kernel], Candidate] = {}
    while True:
        while len(building) < min(IN_FLIGHT, budget - len(study.outcomes)) and (candidate := sampler.propose()):
            building[builder.build(space, candidate, shape, worker.host.gpu.arch)] = candidate
        if not building:
            return
        check_time(deadline)
        ready = wait(building, return_when=FIRST_COMPLETED).done
        build = next(build for build in building if build in ready)
        candidate = building.pop(build)
        outcome: Outcome
        try:
            outcome = worker.trial(space.op.name, shape, build.result().folder, study.best_us())
        except CompileError as error:
            outcome = Failure(f"does not compile: {error}")
        study.record(candidate, outcome)
        sampler.learn(candidate, outcome)
        if isinstance(outcome, Failure):
            say(f"  {candidate} failed: {outcome.reason}")
