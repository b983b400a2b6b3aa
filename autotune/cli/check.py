"""tilefit check."""

import contextlib
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from ..errors import UserError
from ..files import require_writable
from ..runtime.signature import describe
from ..tables.narrowing import narrowed
from ..tables.row_kernels import load_spaces
from . import options
from .output import print_json, require_output, say, tell, write_output


def check(
    ops: options.Ops = None,
    models: options.Models = None,
    tps: options.Tp = None,
    static: Annotated[bool, Option("--static", help="Only what needs no GPU, on every card's tables.")] = False,
    tolerance: options.Tolerance = 5,
    allow_stale: Annotated[bool, Option("--allow-stale", help="Do not fail on stale or some unverified rows.")] = False,
    update: Annotated[bool, Option("--update", help="Store new times for stale rows that still pass.")] = False,
    spaces: options.Spaces = None,
    folder: options.Folder = None,
    json: options.Json = False,
    junit: Annotated[Path | None, Option(metavar="FILE", help="Write JUnit XML, with a case for each row.")] = None,
    markdown: Annotated[Path | None, Option(metavar="FILE", help="Write a summary in Markdown.")] = None,
    allow_busy: options.AllowBusy = False,
) -> None:
    """Fail if a row is wrong, slower, stale or does not compile."""
    from ..check.measured import check_on_gpu, store_update
    from ..check.static import check_static
    from ..check.summaries import as_junit, as_markdown
    from ..check.verdicts import Verdict, Verdicts
    from ..codegen.builder import Builder
    from ..measure.row_judge import RowJudge
    from ..measure.worker import Worker

    deployments, results = options.deployments(models, tps), options.readable(folder)
    if update and (static or results.shipped):
        raise UserError("--update measures on a GPU and writes to your own tables. Drop --static, or give --results.")
    if update:
        require_writable(results.folder, "Give --results a folder that you can write to.")
    summaries = [(path, write) for path, write in ((junit, as_junit), (markdown, as_markdown)) if path]
    for path, _ in summaries:
        require_output(path)
    chosen = options.tuned_operations(ops)
    loaded, jobs = load_spaces(chosen, spaces or ()), [(op, results.tables(op)) for op in chosen]
    own = ((op, row) for op, tables in jobs for t in tables.values() for row in narrowed(op, t, deployments).rows)
    options.require_compiling(spaces, but={(op.name, row.variant) for op, row in own})  # those get a verdict

    flags = [f"--results={folder}"] * bool(folder) + [f"--space={space}" for space in spaces or ()]
    verdicts = Verdicts(static, allow_stale, flags)
    admit = options.admission(allow_busy)
    with Builder() as builder, contextlib.nullcontext() if static else Worker(builder, admit=admit) as worker:
        judge = worker and RowJudge(loaded, results, builder, worker)
        for op, tables in jobs:
            for slug, whole in tables.items():
                table = narrowed(op, whole, deployments)
                if not table.rows or (worker and table.gpu.as_gpu() != worker.host.gpu):
                    continue
                say(f"Checking {slug}/{op.name}.")
                for stored, finding in zip(table.rows, check_static(op, table, loaded, builder), strict=True):
                    if worker and judge:
                        finding = check_on_gpu(op, whole, finding, judge, tolerance / 100)
                        finding = store_update(results, op, worker.host, finding) if update else finding
                    verdicts.rows.append(Verdict(slug, op, whole, stored, finding))
                    if finding.detail and not json:
                        shape = describe(stored.shape)
                        tell(f"{finding.status}: {slug}/{op.name} {shape}: {finding.detail}")
        subject = f" for {worker.host.gpu.name}" if worker else ""
    if not verdicts.rows:
        raise UserError(f"{results.folder} has no row to check{subject}. Run `tilefit tune`, or give --results.")
    for op in chosen if ops else ():
        if all(verdict.op.name != op.name for verdict in verdicts.rows):
            say(f"warning: {results.folder} has no row of {op.name}{subject}, so that was not checked.")
    options.warn_of_strays(results, "checked")

    if json:
        rows, retune = [verdict.as_json() for verdict in verdicts.rows], verdicts.commands()
        print_json({"passed": verdicts.passed, "counts": verdicts.counts, "rows": rows, "retune": retune})
    else:
        for gpu, commands in verdicts.commands().items():
            tell(f"To tune the failed and stale rows again, run this on the {gpu}:", *commands, sep="\n  ")
        tell(verdicts.headline)
    for path, write in summaries:
        write_output(path, write(verdicts))
    if verdicts.failed:
        raise Exit(1)
    if verdicts.inconclusive:
        compilers = {verdict.stored.compiler for verdict in verdicts.rows if verdict.finding.status == "unverified"}
        raise UserError(
            f"the unverified rows could not be compared: they were measured under {', '.join(sorted(compilers))}. "
            "Check in a separate environment that has those compilers, or run `tilefit check --update` on the card."
        )
