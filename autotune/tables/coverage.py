"""How well a card's rows serve a deployment. Each shape that `tune` would search is put to dispatch's own rule."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from ..ops import Operation, Scope, Use
from ..ops.layer_step import asks_for_switch
from ..ops.layer_step.steps import SWITCH
from ..runtime.selection import Gpu, NotTunedError, rows_serving
from ..runtime.signature import Shape, describe
from ..workloads.models import Deployment
from .catalog import Listing
from .format import Result

NO_ROWS = "no rows"

Wanted = Sequence[tuple[Deployment, Scope]]


class Coverage(NamedTuple):
    """Of one key on one card."""

    op: str
    key: Shape  # with the deployment's heads
    shapes: int
    tuned: int  # those of them that have a searched row of their own on this card
    edges_unmeasured: int  # those of these below which no calls were timed
    lenders: list[Shape]  # how the rows that serve others differ, in `gpu` or in `key`. Empty: only in their sizes.
    fallbacks: list[str]  # why no row serves the rest

    @property
    def status(self) -> Literal["tuned", "borrowed", "fallback"]:
        """That of its worst shape."""
        return "fallback" if self.fallbacks else "borrowed" if self.lenders else "tuned"


def called_shapes(op: Operation, wanted: Wanted) -> list[tuple[Shape, list[Shape]]]:
    """Each key that those deployments call, with its shapes."""
    called: dict[str, tuple[Shape, list[Shape]]] = {}
    for deployment, scope in wanted:
        for fixed in op.keys_for(deployment):
            key = {name: fixed[name] for name in op.signature.names if name in fixed}
            called.setdefault(describe(key), (key, []))[1].extend(op.usual_shapes(fixed, scope))
    return [(key, op.distinct(shapes)) for key, shapes in called.values()]


def coverage(listing: Listing, wanted: Wanted, gpu: Gpu) -> list[Coverage]:
    op = listing.space.op
    homes = {
        id(row): {} if table.gpu.as_gpu() == gpu else {"gpu": slug}
        for _, slug, table in listing.layers.each()
        for row in table.rows
    }

    def of_key(key: Shape, shapes: Sequence[Shape]) -> Coverage:
        tuned, lenders, fallbacks = list[Result](), dict[str, Shape](), dict[str, None]()
        for shape in shapes:
            if isinstance(row := _serving_row(listing, shape, gpu), str):
                fallbacks[row] = None
                continue
            # Other heads can give the same row: 16 heads of one token are 8 heads of two.
            is_same = op.order(row.shape) == op.order(shape) and not row.edge
            names = op.key(shape).keys() & key if op.sizes(row.shape) == op.sizes(shape) else key
            differences = {name: row.shape[name] for name in key if name in names and row.shape[name] != key[name]}
            if (lender := {**homes[id(row)], **differences}) or not is_same:
                lenders[describe(lender)] = lender
            else:
                tuned.append(row)
        unmeasured = sum(not row.edges_measured for row in tuned if op.use is not Use.LAYER)
        return Coverage(op.name, key, len(shapes), len(tuned), unmeasured, list(lenders.values()), list(fallbacks))

    return [of_key(*called) for called in called_shapes(op, wanted)]


def _serving_row(listing: Listing, shape: Shape, gpu: Gpu) -> Result | str:
    """Or else why there is none."""
    op = listing.space.op
    if op.use is Use.LAYER:  # a switch only picks the form of a step, and none of its kernels
        row = listing.explain(shape, gpu).row
        return row if row and (row.variant == SWITCH) == asks_for_switch(shape) else NO_ROWS
    try:
        _, found, steps, _ = listing.choose(shape, gpu)
    except NotTunedError:
        return "no kernel fits, not even a fallback"
    if found:
        return listing.result(found)
    *_, refusal, _ = steps
    return refusal if rows_serving(listing.catalog, op.signature, op.signature.dense_call(**shape), gpu) else NO_ROWS
