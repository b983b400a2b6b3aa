"""Says which calls a narrowed package would leave untuned."""

import itertools
from collections.abc import Iterator, Sequence

from ..errors import UserError
from ..ops import Scope
from ..runtime.selection import Gpu
from ..runtime.signature import describe
from ..spaces.space import Space
from ..tables.catalog import Listing
from ..tables.coverage import NO_ROWS, coverage
from ..tables.narrowing import narrowed
from ..tables.overlay import Layers, Overlay
from ..workloads.models import Deployment

Parts = Sequence[tuple[Space, Layers]]


def _chips(parts: Parts) -> list[Gpu]:
    """One card of each chip that has a table."""
    cards = [table.gpu.as_gpu() for _, layers in parts for *_, table in layers.each()]
    return list({card.chip: card for card in reversed(cards)}.values())


def untuned_keys(listings: Sequence[Listing], deployments: Sequence[Deployment]) -> Iterator[str]:
    """Another chip's rows would not serve, so each is looked at apart. The layer needs no row, and has no fallbacks."""
    wanted, chips = [(one, Scope()) for one in deployments], _chips([(one.space, one.layers) for one in listings])
    for listing, gpu in itertools.product((one for one in listings if one.space.fallbacks), chips):
        op = listing.space.op
        gaps = ((describe(op.key(one.key)), why) for one in coverage(listing, wanted, gpu) for why in one.fallbacks)
        for key, why in dict.fromkeys(gaps):
            if why == NO_ROWS:
                yield f"{op.name} has no rows for {key} on {gpu.name}, so fallbacks will serve it."
            else:
                yield f"no row of {op.name} serves some calls at {key} on {gpu.name}: {why}."


def lenders_left_out(
    overlay: Overlay, slugs: Sequence[str] | None, parts: Parts, deployments: Sequence[Deployment]
) -> Iterator[str]:
    """A card is missed where it has a searched row that the user's lack, of a key that the shipped ones lack."""
    for slug in sorted(overlay.cards().difference(slugs)) if slugs else ():
        missed = []
        for space, chosen in parts:
            op = space.op
            try:
                left_out = overlay.layers(op, [slug])
            except UserError as error:  # a damaged table of that card does not stop the package
                yield str(error)
                continue
            for gpu in _chips(parts):
                shipped, own = ([row for t in one.values() for row in t.rows] for one in chosen.for_chip(gpu))
                keys, places = [op.key(row.shape) for row in shipped], {op.order(row.shape) for row in own}
                lent = (row for *_, t in left_out.for_chip(gpu).each() for row in narrowed(op, t, deployments).rows)
                if any(not (r.edge or op.key(r.shape) in keys or op.order(r.shape) in places) for r in lent):
                    missed.append(op.name)
        if missed:
            yield (
                f"{slug} has rows of {', '.join(missed)} that the chosen cards lack and would borrow. "
                f"Add `--gpu {slug}`, or those calls run untuned."
            )
