"""The parent's side of `tilefit bench`: which shapes to time, and what to do when a peer brings the GPU down."""

from collections.abc import Sequence
from pathlib import Path

from ..measure.reports import Failure, TooLarge
from ..measure.worker import LAYER_LIMITS, Worker
from ..ops import Operation, Scope
from ..runtime.selection import Gpu, cards_like, table_for
from ..runtime.signature import Shape, describe
from ..tables.catalog import Listing
from ..workloads.layer import LAYER, LayerCall
from . import Benchmark, LayerTime, PeerResult

OWN_LIMITS, PEER_LIMITS = 3, 15  # in kernels' time limits. A peer may compile at its first call.


def _refitted(op: Operation, shape: Shape, fixed: Shape) -> Shape:
    """`shape` with what is fixed. A free factor of a derived first axis makes up for that, as far as it can."""
    new, (axis, *axes) = {name: fixed.get(name, shape[name]) for name in shape}, op.signature.axes
    free = next((name for name in op.signature.sizes if name not in (axis, *axes, *fixed)), None)
    return {**new, free: max(1, new[free] * op.sizes(shape)[axis] // op.sizes(new)[axis])} if free else new


def tabled_shapes(listing: Listing, gpu: Gpu, deployed: Sequence[Shape], settings: Shape) -> list[Shape]:
    """The rows that agree with what a deployment fixes, or a quick grid where none does.

    With no deployment, the rows of every key that agrees with `settings`.
    """
    op, catalog = listing.space.op, listing.catalog
    layers = (catalog.own, True), (catalog.tables, False)
    groups = (group for tables, _ in layers for card in cards_like(tables, gpu) for group in tables[card])
    keys = {describe(group.key): group.key for group in groups}

    def rows(fixed: Shape) -> list[Shape]:
        key, heads = op.key(fixed), fixed.get("heads", 0)
        tabled = (one for layer in layers for one in table_for(*layer, op.signature, key, gpu, heads))
        refitted = ((_refitted(op, listing.result(one).shape, fixed), one) for one in tabled)
        serving = ((new, one) for new, one in refitted if not one.row.within or listing.choose(new, gpu).found == one)
        return op.distinct([new for new, one in serving if op.sizes(new) == one.row.up_to])

    if deployed:
        found = [
            rows({**fixed, **settings}) or op.usual_shapes({**fixed, **settings}, Scope(True)) for fixed in deployed
        ]
    else:
        usual = {"dtype": op.forms[0].get("dtype"), **settings}
        wanted = {name: value for name, value in usual.items() if name in op.signature.compiled}
        # One form of each family: the others would repeat its rows.
        forms = {op.family(form): form for form in reversed(op.forms) if wanted.items() <= form.items()}
        found = [rows({**key, **settings}) for key in keys.values() if op.form(key) in forms.values()]
    return [shape for shapes in found for shape in shapes]


def run_benchmark(worker: Worker, op: str, shape: Shape, package: Path, peers: Sequence[str]) -> Benchmark | Failure:
    """Raises TooLarge if the shape does not fit."""

    def ask(names: Sequence[str]) -> Benchmark | Failure:
        arguments = op, shape, package, worker.reader, worker.baseline(op, shape), names
        limits = OWN_LIMITS + PEER_LIMITS * len(names)
        answer: Benchmark | Failure = worker.ask(op, shape, limits, f"{__package__}.package", "benchmark", *arguments)
        return answer

    answer = ask(peers)
    if not (peers and worker.crashed) or isinstance(answer := ask([]), Failure):
        return answer
    alone = {name: ask([name]) for name in peers}
    failed = [PeerResult(name, "failed", own.reason) for name, own in alone.items() if isinstance(own, Failure)]
    answer = ask([name for name, own in alone.items() if not isinstance(own, Failure)])
    return answer if isinstance(answer, Failure) else answer._replace(peers=[*answer.peers, *failed])


def run_layer(worker: Worker, call: LayerCall, package: Path) -> LayerTime | Failure:
    """Raises TooLarge if the call does not fit."""
    answer: LayerTime | Failure | None = worker.ask_unstaged(
        LAYER_LIMITS, f"{__package__}.layer", "time_layer", call, package, worker.reader
    )
    if answer is None:
        raise TooLarge(LAYER, call.shape)
    return answer
