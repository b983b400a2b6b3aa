"""tilefit tune."""

import functools
import math
import os
import statistics
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from ..errors import UserError
from ..files import require_writable
from ..ops import Operation, Scope
from ..ops.typical_lengths import checked_lengths
from ..paths import SHIPPED_RESULTS
from ..runtime.signature import Shape, describe
from ..search.ranges import are_too_many, attention_rows, layer_rows
from ..search.schedule import planned_shapes, timed_on
from ..spaces.space import load_space
from ..tables.format import as_json
from ..tables.row_kernels import load_spaces
from ..tables.store import DEFAULT, Results
from ..workloads.layer import LAYER
from ..workloads.models import Deployment
from . import options
from .any_length import with_any_length
from .output import print_columns, print_json, say, tell
from .shapes import Settings
from .work import Work, asked_work, distinct_calls

if TYPE_CHECKING:
    from ..search.job import Summary

TRIALS, QUICK_TRIALS = 64, 24
MOST_WORKERS, CORES_A_WORKER, SHAPES_A_WORKER = 5, 3, 8  # the first is for each GPU
RESUME = (
    "Finished trials and rows are saved, and the same command carries on. "
    "Until then, a size with no row of its own runs a shipped row's kernel, or else the next larger row's."
)


def tune(
    ops: options.Ops = None,
    models: options.Models = None,
    tps: options.Tp = None,
    dtypes: options.Dtype = None,
    kv_dtypes: options.KvDtype = None,
    page_sizes: options.PageSize = None,
    q_lens: options.QLen = None,
    max_batch: Annotated[int | None, Option(min=1, help="Search only the sizes that batches up to this need.")] = None,
    max_len: Annotated[int | None, Option(min=1, help="Search only the bounds that contexts up to this need.")] = None,
    lengths: Annotated[
        str | None, Option(metavar="N,N,N", help="Up to three typical context lengths, to score any-length rows on.")
    ] = None,
    shapes: Annotated[
        list[str] | None, Option("--shape", help="Sizes, such as n=3072,k=1536. Without m, the usual ones. Repeatable.")
    ] = None,
    workloads: options.Workload = None,
    quick: Annotated[bool, Option("--quick", help="Fewer shapes and trials.")] = False,
    trials: Annotated[int | None, Option(min=1, help=f"Trials for each shape. Default: {TRIALS}.")] = None,
    time_limit: Annotated[float | None, Option(min=0, metavar="S", help="Stop after this many seconds.")] = None,
    seed: Annotated[int, Option(min=0, max=2**32 - 1, help="The sampler's seed.")] = 0,
    dry_run: Annotated[bool, Option("--dry-run", help="List the shapes. Needs no GPU.")] = False,
    spaces: options.Spaces = None,
    folder: options.Folder = None,
    json: options.Json = False,
    weights: options.Weights = None,
    redo: Annotated[bool, Option("--redo", help="Decide each --shape's row again, and tune no other.")] = False,
    missing: Annotated[bool, Option("--missing", help="Keep the rows in --results, and tune the rest.")] = False,
    gpus: Annotated[str | None, Option(metavar="0,1", help="Use each of these. Default: the first GPU.")] = None,
    workers: Annotated[int | None, Option(min=1, max=32, help="On each GPU. Default: by the cores and shapes.")] = None,
    storage: Annotated[str | None, Option(metavar="URL", help="Share the job through this PostgreSQL.")] = None,
    allow_busy: options.AllowBusy = False,
) -> None:
    """Find the fastest correct kernel for each shape of a model, on this host's GPUs."""
    deadline = time.monotonic() + (math.inf if time_limit is None else time_limit)
    if not (models or shapes or workloads):
        raise UserError("nothing to tune. Name a model, as in --model deepseek-v3 --tp 8, a --shape or a --workload.")
    lengths = None if lengths is None else checked_lengths(lengths, f"--lengths {lengths!r}", ",")
    devices = {} if gpus is None else options.read_devices(gpus)
    if redo and missing:
        raise UserError("--redo decides rows again, and --missing keeps them. Give one of the two.")
    if redo and max(len(devices), workers or 1) > 1:
        fix = "Give --gpus one GPU" if len(devices) > 1 else "Leave out --workers"
        raise UserError(f"with --redo, each worker would decide every row again. {fix}.")
    combinations = Settings.combinations(dtypes, kv_dtypes, page_sizes, q_lens, weights)
    works = asked_work(ops, models, tps, shapes, workloads, combinations, tuning=not redo)
    layers = distinct_calls(call for work in works for call in work.layers)
    if redo and (models or workloads or layers):
        raise UserError("--redo takes only operations and each row's --shape. `tilefit check` prints such a command.")
    scopes, jobs = [Scope(quick, max_batch, max_len, work.settings.q_len or 1) for work in works], []
    plans = [(work, scope, layer_rows(work.layers, scope)) for work, scope in zip(works, scopes, strict=True)]
    for op in options.tuned_operations(None) if LAYER in (ops or ()) else works[0].ops:
        if redo:
            wanted = [shape for work in works for shape in work.shapes[op.name]]
        else:
            wanted = [
                s for work, scope, ranges in plans for s in (*_planned(op, work, scope), *ranges.get(op.name, ()))
            ]
        if wanted:
            jobs.append((load_space(op, spaces or ()), timed_on(op, op.distinct(wanted), lengths)))
        else:
            _say_why_skipped(op, [one for work in works if op in work.ops for one in work.deployments], bool(ops))
    if not jobs:
        subject = "model" if models else "workload"
        raise UserError(f"nothing to tune for that {subject}. Name no operation, to tune those that it can use.")
    if lengths and not any(space.op.takes_any_length(shape) for space, planned in jobs for shape in planned):
        say("warning: --lengths changes nothing, because none of these rows is for any length.")
    if layers:
        count = sum(len(planned) for _, planned in jobs)
        say(f"The layer's {len(layers)} shapes are tuned as ranges of its operations: {count} rows in all.")
    for space, planned in jobs:
        if space.op.file:
            _rehearse(space.op, planned[0])
    options.require_compiling(spaces)
    if dry_run:
        listed = [(space.op, shape) for space, planned in jobs for shape in planned]
        if missing:
            say("--dry-run does not know the card, so it also lists the shapes whose rows --missing would keep.")
        if json:
            return print_json([{"op": op.name, "shape": shape} for op, shape in listed])
        lines = [(op.name, with_any_length(op, shape, describe(shape))) for op, shape in listed]
        return print_columns(["op", "shape"], lines)

    results = Results(folder or DEFAULT)
    require_writable(results.folder, "Give --results a folder that you can write to.")
    by_name = {space.op.name: planned for space, planned in jobs}
    sources = results, Results(SHIPPED_RESULTS)
    known = {
        name: [row for source in sources for table in source.tables(space.op).values() for row in table.rows]
        for name, space in load_spaces([space.op for space, _ in jobs]).items()
    }

    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the sampler's small solves would wait for busy cores
    from ..measure.worker import Worker
    from ..search.job import Job, run
    from ..search.tuner import Budget

    budget = Budget(trials or (QUICK_TRIALS if quick else TRIALS), seed, deadline, redo, missing)
    open_worker = functools.partial(Worker, admit=options.admission(allow_busy))
    job = Job(by_name, known, spaces or (), results, budget, storage, open_worker, say)
    try:
        summary = run(job, devices, workers or (1 if redo else _usual_workers(job.shapes, len(devices) or 1)))
    except KeyboardInterrupt:
        say(f"Interrupted. {RESUME}")
        raise Exit(130) from None
    return _print_summary(summary, results, json)


def _usual_workers(shapes: Mapping[str, Sequence[Shape]], gpus: int) -> int:
    wanted = min(len(os.sched_getaffinity(0)) // CORES_A_WORKER, sum(map(len, shapes.values())) // SHAPES_A_WORKER)
    return max(1, min(wanted // gpus, MOST_WORKERS))


def _planned(op: Operation, work: Work, scope: Scope) -> list[Shape]:
    given = work.shapes.get(op.name, [])
    if are_too_many(op, given):
        say(f"{op.name} has too many shapes for a row each, so they round up to the usual grid.")
        given = attention_rows(op, given, scope)
    deployed = [fixed for deployment in work.deployments if op in work.ops for fixed in op.keys_for(deployment)]
    return planned_shapes(op, [*given, *deployed], scope)


def _rehearse(op: Operation, shape: Shape) -> None:
    """Runs the user's inputs and reference on the CPU, so that a mistake in them costs no time on a GPU."""
    from ..measure.gate import pose
    from ..ops.problem import problem

    pose(problem(op.name), op.at_axes(shape, dict.fromkeys(op.signature.axes, 1)), "cpu")


def _say_why_skipped(op: Operation, deployments: Sequence[Deployment], is_named: bool) -> None:
    if not all(op.use.unused_by(deployment) for deployment in deployments):
        say(f"Skipped: {op.name} has no kernels for that model's head dimensions.")
    elif deployments and is_named:
        say(f"Skipped: {op.name} {op.use.unused_by(deployments[0])}.")


def _print_summary(summary: "Summary", results: Results, json: bool) -> None:
    finished, skipped = summary.finished, list(summary.skipped.values())
    if not finished:
        say(f"The time limit has passed. {RESUME}")
    if skipped and not summary.rows:
        raise UserError(f"{skipped[0]}, and no other shape was tuned. Free the GPU's memory, and run this again.")
    regrets = {
        name: {"calls": len(left), "median": statistics.median(left), "worst": max(left)}
        for name, left in summary.regrets.items()
        if left
    }
    if json:
        rows = [{"gpu": card, "op": name, **as_json(row)} for (card, name, _), row in summary.rows.items()]
        figures = {"seconds": summary.seconds, "regrets": regrets}
        return print_json({"finished": finished, "rows": rows, "skipped": skipped, **figures})
    if not summary.rows:
        return tell("No row was finished.")
    gains = [row.baseline_us / row.time_us for row in summary.rows.values() if row.backend != "vendor"]
    gain = f", {statistics.geometric_mean(gains):.2f}x faster than the baseline (geometric mean)" if gains else ""
    tell(f"{len(gains)} shapes go to generated kernels{gain}, and {len(summary.rows) - len(gains)} to the vendor's.")
    for name, left in regrets.items():
        tell(
            f"{name} is {left['median']:.1%} behind its best rival at the median of {left['calls']} calls between its "
            f"rows, and {left['worst']:.1%} at worst."
        )
    for reason in skipped:
        tell(f"Skipped: {reason}.")
    return tell(f"The tables are in {results.folder}. `tilefit emit --out DIR` writes the package.")
