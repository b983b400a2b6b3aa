"""A run of `tune`: in this process on the first GPU, or in a process for each of several."""

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..codegen.builder import Builder
from ..errors import UserError
from ..measure.layer_judge import LayerJudge
from ..measure.worker import Worker
from ..ops import operation
from ..process import ChildFailed, call_together
from ..runtime.signature import Shape
from ..spaces.space import Space, adopt_declared
from ..tables.format import Result
from ..tables.row_kernels import load_spaces
from ..tables.store import Results
from .claims import Team
from .layer_search import LayerTuner
from .playoff import Judge
from .trials import OutOfTime
from .tuner import Budget, Place, Tally, Tuner


@dataclass(frozen=True)
class Job:
    """It can be sent to another process."""

    shapes: dict[str, list[Shape]]  # by operation
    known: dict[str, list[Result]]  # likewise: rows that lend their kernels as warm starts
    spaces: Sequence[Path]
    results: Results
    budget: Budget
    storage: str | None
    open_worker: Callable[[Builder], Worker]
    say: Callable[[str], None]


@dataclass
class Summary(Tally):
    rows: dict[Place, Result] = field(default_factory=dict)
    finished: bool = True


def run_here(job: Job, label: str = "", workers: int = 1) -> Summary:
    """`label` opens each line of progress, and `workers` share this host's cores."""

    def say(message: str) -> None:
        job.say(label + message)

    summary, spaces = Summary(), load_spaces(list(map(operation, job.shapes)), job.spaces)
    with contextlib.closing(_team(job, say)) as team, Builder(workers) as builder, job.open_worker(builder) as worker:
        say(f"Tuning on {worker.host.gpu.name}, {job.budget.trials} trials a shape.")
        tuners, layer = dict[str, Tuner](), LayerJudge(spaces, job.results, builder, worker)

        def tuner_of(space: Space) -> Tuner:
            if (name := space.op.name) not in tuners:
                kind = Tuner if space.variants else functools.partial(LayerTuner, layer=layer, tuner_of=tuner_of)
                judge, shapes = Judge(space, builder, worker, say), job.shapes.get(name, [])
                tuners[name] = kind(judge, team, job.results, job.budget, shapes, job.known.get(name, ()))
            return tuners[name]

        deciders = [tuner_of(spaces[name]) for name in job.shapes]
        try:
            plain, layers = ([tuner for tuner in deciders if type(tuner) is kind] for kind in (Tuner, LayerTuner))
            team.finish(task for tuner in plain for task in tuner.tasks(summary, quietly=workers > 1))
            if plain:
                say("Timing calls between the rows.")
            team.finish(task for tuner in plain for task in tuner.edge_tasks(summary))
            team.finish(task for tuner in layers for task in tuner.tasks(summary, quietly=workers > 1))
        except OutOfTime:
            summary.finished = False
    summary.rows = {tuner.place(row.shape): row for tuner in deciders for row in tuner.rows()}
    return summary


def run_on(job: Job, devices: dict[int, str]) -> Summary:
    """`devices` has the user's number for each GPU, and CUDA's name for it. An error on one stops them all."""
    calls = [(job, number, device, len(devices)) for number, device in devices.items()]
    try:
        parts = call_together(_run_on_device, calls)
    except ChildFailed as failure:
        raise UserError(f"a worker has stopped: {failure}. What was finished is saved, so run this again.") from None
    rows = {place: row for part in parts for place, row in part.rows.items()}
    return Summary(
        seconds=[seconds for part in parts for seconds in part.seconds],
        skipped={place: reason for part in parts for place, reason in part.skipped.items() if place not in rows},
        regrets={name: [one for part in parts for one in part.regrets.get(name, ())] for name in job.shapes},
        rows=rows,
        finished=all(part.finished for part in parts),
    )


def _run_on_device(job: Job, number: int, device: str, workers: int) -> Summary:
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # as nvidia-smi numbers them
    os.environ["CUDA_VISIBLE_DEVICES"] = device
    try:
        adopt_declared(job.spaces)
        return run_here(job, f"GPU {number}: ", workers)
    except UserError as error:
        raise UserError(f"on GPU {number} of --gpus: {error}") from None


def _team(job: Job, say: Callable[[str], None]) -> Team:
    if job.storage is None:
        return Team(say, job.budget.deadline)
    from .database import Database  # its drivers are slow to import

    return Database(job.storage, say, job.budget.deadline, redo=job.budget.redo)
