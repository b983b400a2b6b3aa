"""tilefit bench."""

import statistics
from collections.abc import Sequence
from typing import Annotated, Any

from typer import Exit, Option

from ..errors import UserError
from ..runtime.signature import describe
from ..spaces.space import load_space
from ..tables.catalog import Listing
from . import options
from .output import print_columns, print_json, say
from .shapes import Settings
from .work import asked_work

COLUMNS = {
    "time_us": "us", "chained_us": "chained", "baseline_us": "baseline", "speedup": "speed-up", "floor_us": "floor",
    "host_us": "host us", "baseline_host_us": "baseline's", "kernel": "kernel",
}  # fmt: skip

Row = dict[str, Any]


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
) -> None:
    """Time the emitted package beside the baseline and the floor: at each row of this card, or at the shapes given."""
    from ..bench.jobs import run_benchmark, tabled_shapes
    from ..bench.peers import peers_for
    from ..codegen.builder import Builder
    from ..emit.cached import cached_package
    from ..measure.reports import Failure, TooLarge
    from ..measure.worker import Worker

    settings = Settings(dtype, kv_dtype, page_size, q_len)
    tunable = options.tuned_operations(ops, with_shape=bool(shapes))
    deployments, results = [settings.deploy(model, tp) for model in models or ()], options.readable(folder)
    asked = asked_work(ops, models, tp, shapes, workload, settings).shapes
    jobs = [(load_space(op, spaces or ()), results.tables(op), settings.of(op)) for op in tunable]
    rows: list[Row] = []
    failed = False
    with Builder() as builder, Worker(builder) as worker:
        gpu = worker.host.gpu
        for space, tables, fixed in jobs:
            op, listing = space.op, Listing(space, tables, [gpu.arch])
            deployed = [key for deployment in deployments for key in op.keys_for(deployment)]
            tabled = (
                tabled_shapes(listing, gpu, deployed, fixed) if deployed or not (models or shapes or workload) else []
            )
            if not (wanted := {describe(shape): shape for shape in (*asked[op.name], *tabled)}):
                continue
            package = cached_package([listing], builder, say)
            rivals = [peer.name for peer in peers_for(op.name) if peers]
            for shape in wanted.values():
                say(f"Timing {op.name} {describe(shape)}")
                try:
                    answer = run_benchmark(worker, op.name, shape, package, rivals)
                except TooLarge as error:
                    say(f"Skipped: {error}.")
                    continue
                if isinstance(answer, Failure):
                    failed = True
                    say(f"Failed: {answer.reason}")
                    continue
                candidate = listing.orders[listing.choose(shape, gpu).kernel].candidate
                kernel = {"kernel": str(candidate), "backend": space.variants[candidate.variant].backend}
                figures = answer.figures() | (answer.peer_figures() if peers else {})
                say(f"  {figures['time_us']} us, and {op.baseline} {figures['baseline_us']}")
                rows.append({"op": op.name, "shape": shape, **kernel, **figures})
    if not rows and not failed:
        raise UserError(f"nothing was timed on {gpu.name}. Run `tilefit tune` first, or give --model or --shape.")

    if json:
        print_json({"gpu": gpu._asdict(), "rows": rows})
    else:
        lines = [[row["op"], describe(row["shape"]), *(row[key] for key in COLUMNS)] for row in rows]
        print_columns(["op", "shape", *COLUMNS.values()], lines)
        for op in tunable:
            own = [row for row in rows if row["op"] == op.name]
            if gains := [row["speedup"] for row in own if row["backend"] != "vendor"]:
                gain = f"{statistics.geometric_mean(gains):.2f}x over the baseline on {len(gains)} shapes"
                print(f"{gpu.name}, cold cache: {gain} of generated kernels ({op.name} against {op.baseline}).")
            if peers and own:
                _print_peers(op.name, own)
    if failed:
        raise Exit(1)


def _print_peers(op: str, rows: Sequence[Row]) -> None:
    raced = [row for row in rows if row["best_peer"]]
    names = list(dict.fromkeys(peer["name"] for row in raced for peer in row["peers"] if peer["time_us"]))
    lines = []
    for row in raced:
        timed = {peer["name"]: peer for peer in row["peers"] if peer["time_us"]}
        ours = row["time_us"], f"{timed[row['best_peer']]['our_error']:.1e}"
        theirs = [(timed[n]["time_us"], f"{timed[n]['error']:.1e}") if n in timed else ("-", "-") for n in names]
        cells = [cell for pair in (ours, *theirs) for cell in pair]
        lines.append([describe(row["shape"]), *cells, row["best_peer"], row["peer_speedup"]])
    if raced:
        print()
        print_columns([op, *(word for name in ("us", *names) for word in (name, "error")), "best peer", "gain"], lines)
        gains = [row["peer_speedup"] for row in raced]
        mean, least = statistics.geometric_mean(gains), min(gains)
        print(
            f"{op}: {mean:.2f}x over the best peer on {len(gains)} shapes (geometric mean; the least is {least:.2f}x)."
        )
    else:
        print(f"{op}: no peer was timed.")
    absent = [(peer["name"], peer["detail"]) for row in rows for peer in row["peers"] if not peer["time_us"]]
    for name, detail in dict.fromkeys(absent):
        print(f"{name} is left out at {absent.count((name, detail))} of {len(rows)} shapes: {detail}.")
