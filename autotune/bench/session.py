"""One run of `tilefit bench`. A shape that is too large, wrong or fatal to the GPU process costs only its own row."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..codegen.builder import Builder
from ..emit.cached import cached_package
from ..measure.reports import Failure, TooLarge
from ..measure.worker import Worker
from ..runtime.signature import Shape, describe
from ..tables.catalog import Listing
from ..workloads.layer import LAYER, LayerCall
from .jobs import run_benchmark, run_layer
from .peers import peers_for

Row = dict[str, Any]


@dataclass
class Findings:
    """Each entry has an `op` and a `shape`, and then figures or a `reason`."""

    rows: list[Row] = field(default_factory=list)
    skipped: list[Row] = field(default_factory=list)
    failed: list[Row] = field(default_factory=list)


class Session:
    def __init__(self, builder: Builder, worker: Worker, say: Callable[[str], None]) -> None:
        self._builder, self._worker, self._say = builder, worker, say
        self.findings = Findings()

    def time_operation(self, listing: Listing, shapes: Sequence[Shape], peers: bool) -> None:
        time_shape = self.timer_of(listing, peers)
        for shape in shapes:
            time_shape(shape)

    def timer_of(self, listing: Listing, peers: bool) -> Callable[[Shape], Row | None]:
        """It gives a shape's new row of the findings, if there is one."""
        space, op, package = listing.space, listing.space.op, cached_package([listing], self._builder, self._say)
        rivals = [peer.name for peer in peers_for(op.name) if peers]

        def measure(shape: Shape) -> Row | Failure:
            if isinstance(answer := run_benchmark(self._worker, op.name, shape, package, rivals), Failure):
                return answer
            candidate = listing.orders[listing.choose(shape, self._worker.host.gpu).kernel].candidate
            figures = answer.figures() | (answer.peer_figures() if peers else {})
            self._say(f"  {figures['time_us']} us, and {op.baseline} {figures['baseline_us']}")
            return {"kernel": str(candidate), "backend": space.variants[candidate.variant].backend, **figures}

        return lambda shape: self._record(op.name, shape, functools.partial(measure, shape))

    def time_layers(self, listings: Sequence[Listing], calls: Sequence[LayerCall]) -> None:
        """Those with the same weights run one after another, so that the GPU process can keep them."""
        package = cached_package(listings, self._builder, self._say)
        by_weights: dict[str, list[LayerCall]] = {}
        for call in calls:
            by_weights.setdefault(call.weights_key, []).append(call)

        def measure(call: LayerCall) -> Row | Failure:
            if isinstance(answer := run_layer(self._worker, call, package), Failure):
                return answer
            figures = answer.figures()
            self._say(f"  {figures['time_us']} us")
            return {"kernel": "MLALayer", **figures}

        for call in itertools.chain(*by_weights.values()):
            self._record(LAYER, call.shape, functools.partial(measure, call))

    def _record(self, op: str, shape: Shape, measure: Callable[[], Row | Failure]) -> Row | None:
        subject = {"op": op, "shape": shape}
        self._say(f"Timing {op} {describe(shape)}")
        try:
            answer = measure()
        except TooLarge as error:
            self._say(f"Skipped: {error}.")
            self.findings.skipped.append({**subject, "reason": str(error)})
            return None
        if isinstance(answer, Failure):
            self._say(f"Failed: {answer.reason}")
            self.findings.failed.append({**subject, "reason": answer.reason})
            return None
        self.findings.rows.append(row := {**subject, **answer})
        return row
