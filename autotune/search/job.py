"""A run of `tune`: in this process on the first GPU, or in a process for each worker."""

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, TypeVar

from ..codegen.builder import Builder
from ..errors import UserError
from ..measure.layer_judge import LayerJudge
from ..measure.reports import Crowded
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

Answer = TypeVar("Answer")


@dataclass(frozen=True)
class Job:
    """It can be sent to another process."""

    shapes: dict[str, list[Shape]]  # by operation
    known: dict[str, list[Result]]  # likewise: rows that lend their kernels as warm starts
    spaces: Sequence[Path]
    results: Results
    budget: Budget
    storage: str | None
    open_worker: Callable[..., Worker]  # takes a Builder, and options
    say: Callable[[str], None]


@dataclass
class Summary(Tally):
    rows: dict[Place, Result] = field(default_factory=dict)
    finished: bool = True
    was_crowded: bool = False  # its worker has left the rest to the others


class Seat(NamedTuple):
    """A worker's place."""

    number: int | None = None  # the user's for its GPU, if the user gave any
    device: str = ""  # CUDA's name for that
    workers: int = 1  # on this host, which share its cores
    turn: int | None = None  # among those that share its GPU


ALONE = Seat()


def run(job: Job, devices: dict[int, str], workers: int) -> Summary:
    """`devices` has the user's number for each GPU, and CUDA's name for it. With none, the first GPU is used.

    Each gets that many `workers`. One that is crowded out leaves, and what all of them leave goes to a lone one.
    An error on one GPU stops them all.
    """
    if not devices and workers == 1:
        return run_here(job)
    lone = [Seat(number, device, len(devices)) for number, device in devices.items()] or [ALONE]
    parts = list[Summary]()
    if workers > 1:
        _apart(_admit, job, lone)
        job = replace(job, open_worker=functools.partial(job.open_worker, admit=None))
        seats = [seat._replace(workers=len(lone) * workers, turn=turn) for seat in lone for turn in range(workers)]
        parts = _apart(run_here, job, seats)
        done = {seat.number for seat, part in zip(seats, parts, strict=True) if not part.was_crowded}
        lone = [seat for seat in lone if seat.number not in done]
    parts += _apart(run_here, job, lone)
    parts.sort(key=lambda part: not part.was_crowded)  # those that stayed have the later rows
    rows = {place: row for part in parts for place, row in part.rows.items()}
    return Summary(
        seconds=[seconds for part in parts for seconds in part.seconds],
        skipped={place: reason for part in parts for place, reason in part.skipped.items() if place not in rows},
        regrets={name: [one for part in parts for one in part.regrets.get(name, ())] for name in job.shapes},
        rows=rows,
        finished=all(part.finished for part in parts),
    )


def run_here(job: Job, seat: Seat = ALONE) -> Summary:
    def say(message: str) -> None:
        job.say(message if seat.number is None else f"GPU {seat.number}: {message}")

    summary, announce = Summary(), (lambda _: None) if seat.turn else say
    try:
        with (
            contextlib.closing(_team(job, say if job.storage else announce)) as team,
            Builder(seat.workers) as builder,
            job.open_worker(builder, takes_turns=seat.turn is not None) as worker,
        ):
            announce(f"Tuning on {worker.host.gpu.name}, {job.budget.trials} trials a shape.")
            spaces = load_spaces(list(map(operation, job.shapes)), job.spaces)
            tuners, layer = dict[str, Tuner](), LayerJudge(spaces, job.results, builder, worker)

            def tuner_of(space: Space) -> Tuner:
                if (name := space.op.name) not in tuners:
                    kind = Tuner if space.variants else functools.partial(LayerTuner, layer=layer, tuner_of=tuner_of)
                    judge, shapes = Judge(space, builder, worker, say), job.shapes.get(name, [])
                    tuners[name] = kind(judge, team, job.results, job.budget, shapes, job.known.get(name, ()))
                return tuners[name]

            _decide([tuner_of(spaces[name]) for name in job.shapes], team, summary, announce, seat.workers > 1)
    except Crowded as error:
        say(f"One of the workers stops, and its work is done again: {error}.")
        summary.was_crowded = True
    return summary


def _decide(tuners: Sequence[Tuner], team: Team, summary: Summary, say: Callable[[str], None], quietly: bool) -> None:
    plain, layers = ([tuner for tuner in tuners if type(tuner) is kind] for kind in (Tuner, LayerTuner))
    try:
        team.finish(task for tuner in plain for task in tuner.tasks(summary, quietly=quietly))
        if plain:
            say("Timing calls between the rows.")
        team.finish(task for tuner in plain for task in tuner.edge_tasks(summary))
        team.finish(task for tuner in layers for task in tuner.tasks(summary, quietly=quietly))
    except OutOfTime:
        summary.finished = False
    finally:
        summary.rows = {tuner.place(row.shape): row for tuner in tuners for row in tuner.rows()}


def _admit(job: Job, seat: Seat) -> None:
    """The check for a busy GPU would take a worker's fellows for strangers, so it comes before them all."""
    with Builder(seat.workers) as builder, job.open_worker(builder):
        pass


def _apart(work: Callable[[Job, Seat], Answer], job: Job, seats: Sequence[Seat]) -> list[Answer]:
    """In a process for each seat."""
    try:
        return call_together(_in_seat, [(work, job, seat) for seat in seats])
    except ChildFailed as failure:
        raise UserError(f"a worker has stopped: {failure}. What was finished is saved, so run this again.") from None


def _in_seat(work: Callable[[Job, Seat], Answer], job: Job, seat: Seat) -> Answer:
    if seat.number is not None:
        if "CUDA_VISIBLE_DEVICES" not in os.environ:
            os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # as nvidia-smi numbers them
        os.environ["CUDA_VISIBLE_DEVICES"] = seat.device
    try:
        adopt_declared(job.spaces)
        return work(job, seat)
    except UserError as error:
        raise error if seat.number is None else UserError(f"on GPU {seat.number} of --gpus: {error}") from None


def _team(job: Job, say: Callable[[str], None]) -> Team:
    if job.storage is None:
        return Team(say, job.budget.deadline)
    from .database import Database  # its drivers are slow to import

    return Database(job.storage, say, job.budget.deadline, redo=job.budget.redo)
