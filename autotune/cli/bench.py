"""tilefit bench."""

import statistics
from typing import Any

from typer import Exit

from ..errors import UserError
from ..ops import operations
from ..runtime.selection import table_for
from ..runtime.signature import describe
from ..spaces.space import load_space
from ..tables.catalog import Listing
from ..workloads.models import dtype_name
from . import options
from .output import print_columns, print_json, say

COLUMNS = {
    "time_us": "us", "chained_us": "chained", "baseline_us": "baseline", "speedup": "speed-up", "floor_us": "floor",
    "host_us": "host us", "baseline_host_us": "baseline's", "kernel": "kernel",
}  # fmt: skip


def bench(
    ops: options.Ops = None,
    models: options.Models = None,
    tp: options.Tp = 1,
    dtype: options.Dtype = None,
    shapes: options.Shapes = None,
    spaces: options.Spaces = None,
    folder: options.Folder = None,
    json: options.Json = False,
) -> None:
    """Time the emitted package beside the baseline and the floor: at each row of this card, or at --shape."""
    from ..bench import Benchmark
    from ..codegen.builder import Builder
    from ..emit.cached import cached_package
    from ..measure.reports import Failure, TooLarge
    from ..measure.worker import Worker

    deployments, results = options.deployments(models, tp, dtype), options.readable(folder)
    jobs = [
        (load_space(op, spaces or ()), results.tables(op), [options.parse_shape(op, s, dtype) for s in shapes or ()])
        for op in operations(ops)
    ]
    rows: list[dict[str, Any]] = []
    failed = False
    with Builder() as builder, Worker(builder) as worker:
        gpu = worker.host.gpu
        for space, tables, asked in jobs:
            op, listing = space.op, Listing(space, tables, [gpu.arch])
            groups = listing.catalog.tables.get(table_for(listing.catalog, gpu) or gpu, ())
            keys = [key for deployment in deployments for key in op.keys_for(deployment)]
            if not keys and not asked:
                keys = [group.key for group in groups if group.key["dtype"] == dtype_name(dtype or "bf16")]
            for key in keys:
                points = [row.up_to for group in groups if group.key == key for row in group.rows]
                asked += [{**point, **key} for point in points or op.points(True, None)]
            package = cached_package([listing], builder, say)
            for shape in {describe(shape): shape for shape in asked}.values():
                say(f"Timing {op.name} {describe(shape)}")
                try:
                    answer: Benchmark | Failure = worker.ask(
                        op.name, shape, 3, "autotune.bench.package", "benchmark", op.name, shape, package, worker.reader
                    )
                except TooLarge as error:
                    say(f"Skipped: {error}.")
                    continue
                if isinstance(answer, Failure):
                    failed = True
                    say(f"Failed: {answer.reason}")
                    continue
                candidate = listing.orders[listing.choose(shape, gpu).kernel].candidate
                kernel = {"kernel": str(candidate), "backend": space.variants[candidate.variant].backend}
                rows.append({"op": op.name, "shape": shape, **kernel, **answer.figures()})
    if not rows and not failed:
        raise UserError(f"nothing was timed on {gpu.name}. Run `tilefit tune` first, or give --model or --shape.")

    if json:
        print_json({"gpu": gpu._asdict(), "rows": rows})
    else:
        lines = [[row["op"], describe(row["shape"]), *(row[key] for key in COLUMNS)] for row in rows]
        print_columns(["op", "shape", *COLUMNS.values()], lines)
        if gains := [row["speedup"] for row in rows if row["backend"] != "vendor"]:
            mean = statistics.geometric_mean(gains)
            print(f"{gpu.name}, cold cache: {mean:.2f}x over the baseline on {len(gains)} shapes of generated kernels.")
    if failed:
        raise Exit(1)
