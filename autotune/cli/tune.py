"""tilefit tune."""

import functools
import math
import os
import statistics
import time
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from ..errors import UserError
from ..files import require_writable
from ..ops import Scope, operations
from ..paths import SHIPPED_RESULTS
from ..runtime import layer
from ..runtime.signature import describe
from ..search.ranges import are_too_many, attention_rows, layer_rows
from ..search.schedule import planned_shapes
from ..spaces.space import load_space
from ..tables.format import as_json
from ..tables.store import DEFAULT, Results
from ..workloads.layer import LAYER
from . import options
from .output import print_columns, print_json, say
from .shapes import Settings
from .work import asked_work

if TYPE_CHECKING:
    from ..search.job import Summary

TRIALS, QUICK_TRIALS = 64, 24
RESUME = (
    "Finished trials and rows are saved, and the same command carries on. "
    "Until then, a size with no row of its own runs a shipped row's kernel, or else the next larger row's."
)


def tune(
    ops: options.Ops = None,
    models: options.Models = None,
    tp: options.Tp = 1,
    dtype: options.Dtype = None,
    kv_dtype: options.KvDtype = None,
    page_size: options.PageSize = None,
    q_len: options.QLen = None,
    max_batch: Annotated[int | None, Option(min=1, help="Search only the sizes that batches up to this need.")] = None,
    max_len: Annotated[int | None, Option(min=1, help="Search only the bounds that contexts up to this need.")] = None,
    shapes: Annotated[
        list[str] | None, Option("--shape", help="Sizes, such as n=3072,k=1536. Without m, the usual ones. Repeatable.")
    ] = None,
    workload: options.Workload = None,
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
    gpus: Annotated[str | None, Option(metavar="0,1", help="Run a worker on each. Default: the first GPU.")] = None,
    storage: Annotated[str | None, Option(metavar="URL", help="Share the job through this PostgreSQL.")] = None,
    allow_busy: options.AllowBusy = False,
) -> None:
    """Find the fastest correct kernel for each shape of a model, on this host's GPUs."""
    deadline = time.monotonic() + (math.inf if time_limit is None else time_limit)
    if not (models or shapes or workload):
        raise UserError("nothing to tune. Name a model, as in --model deepseek-v3 --tp 8, a --shape or a --workload.")
    devices = {} if gpus is None else options.read_devices(gpus)
    if redo and len(devices) > 1:
        raise UserError("with --redo, each worker would decide every row again. Give --gpus one GPU.")
    settings = Settings(dtype, kv_dtype, page_size, q_len, weights)
    scope, jobs = Scope(quick, max_batch, max_len, q_len or 1), []
    work = asked_work(ops, models, tp, shapes, workload, settings, tuning=not redo)
    if redo and (models or workload or work.layers):
        raise UserError("--redo takes only operations and each row's --shape. `tilefit check` prints such a command.")
    ranges = layer_rows(work.layers, scope)
    for op in options.tuned_operations(None) if LAYER in (ops or ()) else work.ops:
        deployments = work.deployments if op in work.ops else []
        given = work.shapes.get(op.name, [])
        if not redo and are_too_many(op, given):
            say(f"{op.name} has too many shapes for a row each, so they round up to the usual grid.")
            given = attention_rows(op, given, scope)
        wanted = [*given, *(fixed for one in deployments for fixed in op.keys_for(one))]
        if planned := op.distinct(given if redo else [*planned_shapes(op, wanted, scope), *ranges.get(op.name, ())]):
            jobs.append((load_space(op, spaces or ()), planned))
        elif deployments and all(op.use.unused_by(deployment) for deployment in deployments):
            if ops:
                say(f"Skipped: {op.name} {op.use.unused_by(deployments[0])}.")
        elif deployments:
            say(f"Skipped: {op.name} has no kernels for that model's head dimensions.")
    if not jobs:
        subject = "model" if models else "workload"
        raise UserError(f"nothing to tune for that {subject}. Name no operation, to tune those that it can use.")
    if work.layers:
        count = sum(len(planned) for _, planned in jobs)
        say(f"The layer's {len(work.layers)} shapes are tuned as ranges of its operations: {count} rows in all.")
    if dry_run:
        listed = [(space.op.name, shape) for space, planned in jobs for shape in planned]
        if json:
            return print_json([{"op": name, "shape": shape} for name, shape in listed])
        return print_columns(["op", "shape"], [(name, describe(shape)) for name, shape in listed])

    results = Results(folder or DEFAULT)
    require_writable(results.folder, "Give --results a folder that you can write to.")
    by_name = {space.op.name: planned for space, planned in jobs}
    sources = results, Results(SHIPPED_RESULTS)
    known = {
        op.name: [row for source in sources for table in source.tables(op).values() for row in table.rows]
        for op in operations([*by_name, *(layer.OPERATIONS if layer.TABLE in by_name else ())])
    }

    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the sampler's small solves would wait for busy cores
    from ..measure.worker import Worker
    from ..search.job import Job, run_here, run_on
    from ..search.tuner import Budget

    budget = Budget(trials or (QUICK_TRIALS if quick else TRIALS), seed, deadline, redo)
    open_worker = functools.partial(Worker, admit=options.admission(allow_busy))
    job = Job(by_name, known, spaces or (), results, budget, storage, open_worker, say)
    try:
        summary = run_on(job, devices) if devices else run_here(job)
    except KeyboardInterrupt:
        say(f"Interrupted. {RESUME}")
        raise Exit(130) from None
    return _print_summary(summary, results, json)


def _print_summary(summary: "Summary", results: Results, json: bool) -> None:
    finished, skipped = summary.finished, list(summary.skipped.values())
    if not finished:
        say(f"The time limit has passed. {RESUME}")
    if skipped and not summary.rows:
        raise UserError(f"{skipped[0]}, and no other shape was tuned. Free the GPU's memory, and run this again.")
    if json:
        rows = [{"gpu": card, "op": name, **as_json(row)} for (card, name, _), row in summary.rows.items()]
        return print_json({"finished": finished, "rows": rows, "skipped": skipped, "seconds": summary.seconds})
    if not summary.rows:
        return print("No row was finished.")
    gains = [row.baseline_us / row.time_us for row in summary.rows.values() if row.backend != "vendor"]
    gain = f", {statistics.geometric_mean(gains):.2f}x faster than the baseline (geometric mean)" if gains else ""
    print(f"{len(gains)} shapes go to generated kernels{gain}, and {len(summary.rows) - len(gains)} to the vendor's.")
    for reason in skipped:
        print(f"Skipped: {reason}.")
    return print(f"The tables are in {results.folder}. `tilefit emit --out DIR` writes the package.")
