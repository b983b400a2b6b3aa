"""Runs one shape's trials. Several are compiling while the GPU measures one."""

import math
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait

from ..codegen.builder import Builder
from ..codegen.kernel import Kernel
from ..codegen.recipe import CompileError
from ..errors import UserError
from ..measure.reports import Failure, TooLarge
from ..measure.worker import Worker
from ..runtime.signature import Shape, describe
from ..spaces.space import Candidate, Space
from ..tables.rows import build_forms
from .sampler import Sampler
from .study import Outcome, Study

IN_FLIGHT = 16  # more would keep more cores busy, but each proposal would know less
FINALISTS = 5
POLL_S = 1  # how often a wait for the compiler looks at the deadline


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
    arch = worker.host.gpu.arch
    building: dict[Future[Kernel], Candidate] = {}
    unproposed = budget - len(study.outcomes)

    def keep_cores_busy() -> None:
        nonlocal unproposed
        while len(building) < IN_FLIGHT and unproposed > 0 and (candidate := sampler.propose()):
            building[builder.build(space, candidate, shape, arch)] = candidate
            unproposed -= 1
        if len(building) < IN_FLIGHT // 2:  # the play-off will need the leaders in every form
            for leader in study.ranking()[:FINALISTS]:
                build_forms(builder, space, leader, shape, arch)

    keep_cores_busy()
    while building:
        check_time(deadline)
        ready = wait(building, POLL_S, FIRST_COMPLETED).done
        if not (build := next((build for build in building if build in ready), None)):
            continue
        candidate = building.pop(build)
        outcome: Outcome
        try:
            outcome = worker.trial(
                space.op.name, shape, build.result().folder, study.best_us(), meanwhile=keep_cores_busy
            )
        except CompileError as error:
            outcome = Failure(f"does not compile: {error}")
            keep_cores_busy()
        if worker.crashed:
            _require_working_gpu(space, shape, builder, worker)
        study.record(candidate, outcome)
        sampler.learn(candidate, outcome)
        if isinstance(outcome, Failure):
            say(f"  {candidate} failed: {outcome.reason}")


def _require_working_gpu(space: Space, shape: Shape, builder: Builder, worker: Worker) -> None:
    """A crash is held against a candidate for good, so first see that the baseline survives the same trial."""
    gpu = worker.host.gpu
    vendors = (Candidate(name, ()) for name, variant in space.variants.items() if variant.backend == "vendor")
    vendor = space.first_fitting(vendors, shape, gpu)
    library = builder.build(space, vendor, shape, gpu.arch).result().folder if vendor else None
    if kernel := library or worker.baseline(space.op.name, shape):
        answer = worker.trial(space.op.name, shape, kernel, math.inf)
        if worker.crashed and isinstance(answer, Failure):
            if answer.is_lack_of_memory:
                raise TooLarge(space.op.name, shape)
            raise UserError(
                f"even {space.op.baseline} fails at {describe(shape)}: {answer.reason}. "
                "Check the GPU with nvidia-smi, then run this again."
            )
