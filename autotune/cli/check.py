"""tilefit check."""

import contextlib
from collections import Counter
from typing import Annotated

from typer import Exit, Option

from ..errors import UserError
from ..files import require_writable
from ..runtime.signature import describe
from ..spaces.space import load_space
from ..tables.format import as_json
from . import options
from .output import print_json, say


def check(
    ops: options.Ops = None,
    models: options.Models = None,
    tp: options.Tp = 1,
    static: Annotated[bool, Option("--static", help="Only what needs no GPU, on every card's tables.")] = False,
    tolerance: Annotated[float, Option(min=0, metavar="PCT", help="How much slower a row may be.")] = 5,
    allow_stale: Annotated[bool, Option("--allow-stale", help="List stale rows, but do not fail on them.")] = False,
    update: Annotated[bool, Option("--update", help="Store new times for stale rows that still pass.")] = False,
    spaces: options.Spaces = None,
    folder: options.Folder = None,
    json: options.Json = False,
) -> None:
    """Fail if a row is wrong, slower, stale or does not compile."""
    from ..check.measured import check_on_gpu, store_update
    from ..check.static import FAILURES, check_static
    from ..codegen.builder import Builder
    from ..measure.worker import Worker

    deployments, results = options.deployments(models, tp), options.readable(folder)
    if update and (static or results.shipped):
        raise UserError("--update measures on a GPU and writes to your own tables. Drop --static, or give --results.")
    if update:
        require_writable(results.folder, "Give --results a folder that you can write to.")
    jobs = [(load_space(op, spaces or ()), results.tables(op)) for op in options.tuned_operations(ops)]

    report, counts = [], Counter[str]()
    with Builder() as builder, contextlib.nullcontext() if static else Worker(builder) as worker:
        for space, tables in jobs:
            op = space.op
            for slug, table in tables.items():
                if worker and table.gpu.as_gpu() != worker.host.gpu:
                    continue
                say(f"Checking {slug}/{op.name}.")
                for finding in check_static(space, options.narrowed(op, table, deployments), builder):
                    if worker:
                        finding = check_on_gpu(op, table, finding, worker, tolerance / 100)
                        finding = store_update(results, op, worker.host, finding) if update else finding
                    row, status, detail, _ = finding
                    counts[status] += 1
                    report.append({**as_json(row), "gpu": slug, "op": op.name, "status": status, "detail": detail})
                    if detail and not json:
                        print(f"{status}: {slug}/{op.name} {describe(row.shape)}: {detail}", flush=True)
        if not report:
            subject = f" for {worker.host.gpu.name}" if worker else ""
            raise UserError(f"{results.folder} has no row to check{subject}. Run `tilefit tune`, or give --results.")

    passed = not any(counts[status] for status in FAILURES if not (allow_stale and status == "stale"))
    if json:
        print_json({"passed": passed, "counts": counts, "rows": report})
    else:
        tally = ", ".join(f"{count} {status}" for status, count in counts.most_common())
        print(f"{'Passed' if passed else 'Failed'}: {tally}{' (static: nothing was run)' if static else ''}.")
    if not passed:
        raise Exit(1)
