"""What `tilefit bench` prints for a reader."""

import statistics
from collections.abc import Sequence

from ..bench.session import Findings, Row
from ..ops import operation
from ..runtime.signature import describe
from ..workloads.layer import LAYER
from .output import print_columns, tell

COLUMNS = {
    "time_us": "us", "chained_us": "chained", "baseline_us": "baseline", "speedup": "speed-up", "floor_us": "floor",
    "host_us": "host us", "baseline_host_us": "baseline's", "kernel": "kernel",
}  # fmt: skip


def print_report(card: str, findings: Findings, peers: bool) -> None:
    if rows := [row for row in findings.rows if row["op"] != LAYER]:
        _print_operations(card, rows, peers)
    if layers := [row for row in findings.rows if row["op"] == LAYER]:
        _print_layers(card, layers)
    for row in findings.skipped:
        tell(f"Skipped: {row['reason']}.")
    for row in findings.failed:
        tell(f"Failed: {row['op']} at {describe(row['shape'])}: {row['reason']}")


def _print_layers(card: str, rows: Sequence[Row]) -> None:
    """Only a sparse layer has a baseline and a floor."""
    compared = ("baseline_us", "speedup", "floor_us") if any(row["floor_us"] for row in rows) else ()
    times = "time_us", "chained_us", *compared
    lines = [
        [LAYER, describe(row["shape"]), *(row[key] or "-" for key in times), row["spread_us"], f"{row['error']:.1e}"]
        for row in rows
    ]
    print_columns(["op", "shape", *(COLUMNS[key] for key in times), "spread", "error"], lines)
    tell(f"{card}, cold cache: the layer at {len(rows)} shapes.")


def _print_operations(card: str, rows: Sequence[Row], peers: bool) -> None:
    lines = [[row["op"], describe(row["shape"]), *(row[key] for key in COLUMNS)] for row in rows]
    print_columns(["op", "shape", *COLUMNS.values()], lines)
    for op in map(operation, dict.fromkeys(row["op"] for row in rows)):
        own = [row for row in rows if row["op"] == op.name]
        if gains := [row["speedup"] for row in own if row["backend"] != "vendor"]:
            gain = f"{statistics.geometric_mean(gains):.2f}x over the baseline on {len(gains)} shapes"
            tell(f"{card}, cold cache: {gain} of generated kernels ({op.name} against {op.baseline}).")
        if peers:
            _print_peers(op.name, own)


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
        tell()
        print_columns([op, *(word for name in ("us", *names) for word in (name, "error")), "best peer", "gain"], lines)
        gains = [row["peer_speedup"] for row in raced]
        mean, least = statistics.geometric_mean(gains), min(gains)
        tell(
            f"{op}: {mean:.2f}x over the best peer on {len(gains)} shapes (geometric mean; the least is {least:.2f}x)."
        )
    else:
        tell(f"{op}: no peer was timed.")
    absent = [(peer["name"], peer["detail"]) for row in rows for peer in row["peers"] if not peer["time_us"]]
    for name, detail in dict.fromkeys(absent):
        tell(f"{name} is left out at {absent.count((name, detail))} of {len(rows)} shapes: {detail}.")
