"""tilefit bench."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from ..errors import UserError, choices
from ..files import require_writable
from ..ops import Operation, operations
from ..runtime import layer
from ..runtime.signature import describe
from ..spaces.space import load_space
from ..tables.catalog import Listing
from ..workloads.layer import LAYER
from . import options
from .output import print_json, say
from .shapes import Settings
from .work import asked_work

BACKENDS = ("vllm", "sglang", "trtllm")  # the only folders that aiconfigurator looks in


def bench(
    ops: options.Ops = None,
    models: options.Models = None,
    tp: options.Tp = 1,
    dtype: options.Dtype = None,
    kv_dtype: options.KvDtype = None,
    page_size: options.PageSize = None,
    q_len: options.QLen = None,
    shapes: options.Shapes = None,
    workload: options.Workload = None,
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
    from ..bench.jobs import tabled_shapes
    from ..bench.session import Session
    from ..codegen.builder import Builder
    from ..measure.worker import Worker
    from .bench_report import print_report

    settings = Settings(dtype, kv_dtype, page_size, q_len, weights)
    work, overlay = asked_work(ops, models, tp, shapes, workload, settings), options.overlaid(folder)
    if export_backend not in BACKENDS:
        raise UserError(f"unknown --export-backend {export_backend!r}. {choices(export_backend, BACKENDS)}")
    if export:
        require_writable(export, FIX)
    if layer.TABLE in (ops or ()) or work.shapes.get(layer.TABLE):
        raise UserError(f"{layer.TABLE} is a table, and no function. Run `tilefit bench {LAYER} --model NAME` instead.")
    work = work._replace(ops=[op for op in work.ops if op.name != layer.TABLE])
    steps = operations([*layer.OPERATIONS, *layer.FUSED, layer.TABLE]) if work.layers else []
    parts = {op.name: (load_space(op, spaces or ()), overlay.layers(op)) for op in (*work.ops, *steps)}
    with Builder() as builder, Worker(builder, admit=options.admission(allow_busy)) as worker:
        gpu, session = worker.host.gpu, Session(builder, worker, say)
        destination, findings = export and Export(export, export_backend, gpu), session.findings

        def listing_of(op: Operation) -> Listing:
            space, layers = parts[op.name]
            shipped, own = layers.for_chip(gpu)
            return Listing(space, shipped, [gpu.arch], own, builder)

        try:
            for op in work.ops:
                listing = listing_of(op)
                deployed = [key for deployment in work.deployments for key in op.keys_for(deployment)]
                at_rows = deployed or not (models or shapes or workload)
                tabled = tabled_shapes(listing, gpu, deployed, settings.of(op)) if at_rows else []
                if wanted := {describe(shape): shape for shape in (*work.shapes[op.name], *tabled)}:
                    session.time_operation(listing, list(wanted.values()), peers)
            if work.layers:
                session.time_layers(list(map(listing_of, steps)), work.layers)
        finally:  # an interrupted run keeps what it has measured
            exported = {"export": destination.write(findings.rows, say)} if destination else {}
    if findings.skipped and not (findings.rows or findings.failed):
        reason = findings.skipped[0]["reason"]
        raise UserError(f"nothing was timed on {gpu.name}: {reason}. Give a smaller shape, or free that memory.")
    if not (findings.rows or findings.failed):
        raise UserError(f"nothing was timed on {gpu.name}. Run `tilefit tune` first, or give --model or --shape.")

    if json:
        print_json({"gpu": gpu._asdict(), **vars(findings), **exported})
    else:
        print_report(gpu.name, findings, peers)
    if findings.failed:
        raise Exit(1)
