"""tilefit tune."""

import math
import os
import statistics
import time
from typing import Annotated

from typer import Exit, Option

from ..errors import UserError
from ..files import require_writable
from ..ops import Scope
from ..paths import SHIPPED_RESULTS
from ..runtime.signature import describe
from ..search.schedule import planned_shapes
from ..spaces.space import load_space
from ..tables.format import as_json
from ..tables.store import DEFAULT, Results
from . import options
from .output import print_columns, print_json, say
from .shapes import Settings, asked_shapes

TRIALS, QUICK_TRIALS = 64, 24
RESUME = (
    "Finished trials and rows are saved, and the same command carries on. "
    "Until then, a size with no row of its own runs the next larger row's kernel."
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
) -> None:
    """Find the fastest correct kernel for each shape of a model, on this GPU."""
    deadline = time.monotonic() + (math.inf if time_limit is None else time_limit)
    if not (models or shapes or workload):
        raise UserError("nothing to tune. Name a model, as in --model deepseek-v3 --tp 8, a --shape or a --workload.")
    settings, scope = Settings(dtype, kv_dtype, page_size, q_len), Scope(quick, max_batch, max_len, q_len or 1)
    deployments, jobs = [settings.deploy(model, tp) for model in models or ()], []
    tunable = options.tuned_operations(ops, with_shape=bool(shapes))
    asked = asked_shapes(tunable, shapes, workload, settings, needs_axes=False)
    for op in tunable:
        if wanted := [*asked[op.name], *(fixed for deployment in deployments for fixed in op.keys_for(deployment))]:
            jobs.append((load_space(op, spaces or ()), planned_shapes(op, wanted, scope)))
        elif deployments and all(op.use.unused_by(deployment) for deployment in deployments):
            if ops:
                say(f"Skipped: {op.name} {op.use.unused_by(deployments[0])}.")
        elif deployments:
            say(f"Skipped: {op.name} has no kernels for that model's head dimensions.")
    if not jobs:
        raise UserError("nothing to tune for that model. Name no operation, to tune those that it can use.")
    if dry_run:
        listed = [(space.op.name, shape) for space, planned in jobs for shape in planned]
        if json:
            return print_json([{"op": name, "shape": shape} for name, shape in listed])
        return print_columns(["op", "shape"], [(name, describe(shape)) for name, shape in listed])

    results = Results(folder or DEFAULT)
    require_writable(results.folder, "Give --results a folder that you can write to.")
    known = {
        space.op.name: [
            row
            for source in (results, Results(SHIPPED_RESULTS))
            for table in source.tables(space.op).values()
            for row in table.rows
        ]
        for space, _ in jobs
    }

    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the sampler's small solves would wait for busy cores
    from ..codegen.builder import Builder
    from ..measure.worker import Worker
    from ..search.playoff import Judge
    from ..search.trials import OutOfTime
    from ..search.tuner import Budget, Summary, Tuner

    budget, summary, finished = Budget(trials or (QUICK_TRIALS if quick else TRIALS), seed, deadline), Summary(), True
    try:
        with Builder() as builder, Worker(builder) as worker:
            say(f"Tuning on {worker.host.gpu.name}, {budget.trials} trials a shape.")
            for space, planned in jobs:
                Tuner(Judge(space, builder, worker, say), results, budget, known[space.op.name]).tune(planned, summary)
    except OutOfTime:
        finished = False
        say(f"The time limit has passed. {RESUME}")
    except KeyboardInterrupt:
        say(f"Interrupted. {RESUME}")
        raise Exit(130) from None

    if summary.skipped and not summary.rows:
        raise UserError(
            f"{summary.skipped[0]}, and no other shape was tuned. Free the GPU's memory, and run this again."
        )
    if json:
        rows = [{"op": name, **as_json(row)} for name, row in summary.rows]
        return print_json({"finished": finished, "rows": rows, "skipped": summary.skipped, "seconds": summary.seconds})
    if not summary.rows:
        return print("No row was finished.")
    gains = [row.baseline_us / row.time_us for _, row in summary.rows if row.backend != "vendor"]
    gain = f", {statistics.geometric_mean(gains):.2f}x faster than the baseline (geometric mean)" if gains else ""
    print(f"{len(gains)} shapes go to generated kernels{gain}, and {len(summary.rows) - len(gains)} to the vendor's.")
    for reason in summary.skipped:
        print(f"Skipped: {reason}.")
    return print(f"The tables are in {results.folder}. `tilefit emit --out DIR` writes the package.")
