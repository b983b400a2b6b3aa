"""tilefit bench."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from ..errors import UserError, choices
from ..files import require_writable
from ..ops import operation
from ..ops.layer_step import OPERATION as WHOLE_LAYER
from ..ops.layer_step.steps import RUNS
from ..runtime.layer import SPARSE_FUSED, SPARSE_OPERATIONS
from ..runtime.selection import Gpu
from ..runtime.signature import Shape, describe
from ..tables.catalog import Listing, package_listings
from ..tables.row_kernels import load_spaces
from ..workloads.layer import LAYER
from . import options
from .output import print_json, say
from .shapes import Settings
from .work import Work, asked_work, distinct_calls

BACKENDS = ("vllm", "sglang", "trtllm")  # the only folders that aiconfigurator looks in


def bench(
    ops: options.Ops = None,
    models: options.Models = None,
    tps: options.Tp = None,
    dtypes: options.Dtype = None,
    kv_dtypes: options.KvDtype = None,
    page_sizes: options.PageSize = None,
    q_lens: options.QLen = None,
    shapes: options.Shapes = None,
    workloads: options.Workload = None,
    peers: Annotated[bool, Option("--peers", help="Also time FlashMLA and the like, where installed.")] = False,
    spaces: options.Spaces = None,
    folder: options.Folder = None,
    json: options.Json = False,
    weights: options.Weights = None,
    export: Annotated[Path | None, Option(metavar="DIR", help="Also write aiconfigurator's tables here.")] = None,
    export_backend: Annotated[
        str, Option(metavar="|".join(BACKENDS), help="The backend that aiconfigurator finds them under.")
    ] = BACKENDS[0],
    allow_busy: options.AllowBusy = False,
) -> None:
    """Time the emitted package beside the baseline and the floor: at each row of this card, or at the shapes given.

    The name `layer` stands for the whole MLA layer.
    """
    from ..bench.export import FIX, Export
    from ..bench.session import Session
    from ..codegen.builder import Builder
    from ..measure.worker import Worker
    from .bench_report import print_report

    combinations = Settings.combinations(dtypes, kv_dtypes, page_sizes, q_lens, weights)
    works, overlay = asked_work(ops, models, tps, shapes, workloads, combinations), options.overlaid(folder)
    if export_backend not in BACKENDS:
        raise UserError(f"unknown --export-backend {export_backend!r}. {choices(export_backend, BACKENDS)}")
    if export:
        require_writable(export, FIX)
    calls = distinct_calls(call for work in works for call in work.layers)
    sparse = (*SPARSE_OPERATIONS, *SPARSE_FUSED) if any(call.is_sparse for call in calls) else ()
    layer_ops = [WHOLE_LAYER, *map(operation, sparse)] if calls else []
    loaded = load_spaces([*works[0].ops, *layer_ops], spaces or ())
    layers = {name: overlay.layers(space.op) for name, space in loaded.items()}
    timed = [op.name for op in works[0].ops if loaded[op.name].variants]  # the others have no function in a package
    for name in (op.name for op in works[0].ops if op.name not in timed):
        if name in (ops or ()) or any(work.shapes[name] for work in works):
            raise UserError(f"{name} is a table, and no function. Run `tilefit bench {LAYER} --model NAME` instead.")
    options.require_compiling(spaces)
    with Builder() as builder, Worker(builder, admit=options.admission(allow_busy)) as worker:
        gpu, session = worker.host.gpu, Session(builder, worker, say)
        destination, findings = export and Export(export, export_backend, gpu), session.findings

        def listings(*names: str) -> list[Listing]:
            return package_listings([(loaded[name], layers[name].for_chip(gpu)) for name in names], [gpu.arch], builder)

        plan = [(one, _wanted(one, gpu, works, not (models or shapes or workloads))) for one in listings(*timed)]
        if destination:
            planned = [(listing.space.op.name, shape) for listing, wanted in plan for shape in wanted]
            destination.require_room([*planned, *((LAYER, call.shape) for call in calls)])
        exported: dict[str, object] = {}
        try:
            for listing, wanted in plan:
                if wanted:
                    session.time_operation(listing, wanted, peers)
            if calls:
                session.time_layers(listings(*dict.fromkeys([*RUNS, *sparse]), WHOLE_LAYER.name), calls)
        except BaseException:
            if destination:  # an interrupted run keeps what it has measured
                destination.write(findings.rows, say)
            raise
    if findings.skipped and not (findings.rows or findings.failed):
        reason = findings.skipped[0]["reason"]
        raise UserError(f"nothing was timed on {gpu.name}: {reason}. Give a smaller shape, or free that memory.")
    if not (findings.rows or findings.failed):
        raise UserError(f"nothing was timed on {gpu.name}. Run `tilefit tune` first, or give --model or --shape.")

    try:
        if destination:
            exported["export"] = destination.write(findings.rows, say)
    finally:  # an export that fails does not take the times with it
        if json:
            print_json({"gpu": gpu._asdict(), **vars(findings), **exported})
        else:
            print_report(gpu.name, findings, peers)
    if findings.failed:
        raise Exit(1)


def _wanted(listing: Listing, gpu: Gpu, works: Sequence[Work], at_every_row: bool) -> list[Shape]:
    from ..bench.jobs import tabled_shapes

    op, shapes = listing.space.op, list[Shape]()
    for work in works:
        deployed = [key for deployment in work.deployments for key in op.keys_for(deployment)]
        shapes += work.shapes[op.name]
        if deployed or at_every_row:
            shapes += tabled_shapes(listing, gpu, deployed, work.settings.of(op))
    return list({describe(shape): shape for shape in shapes}.values())
