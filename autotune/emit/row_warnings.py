"""Says which rows of a package no longer have the kernel that was measured."""

import shlex
from collections.abc import Iterator

from ..codegen.builder import Builder
from ..paths import SHIPPED_RESULTS
from ..runtime.signature import describe
from ..tables.catalog import Listing
from ..tables.rows import build_row, freshness

_CAUSES = {"stale": "their code has changed", "unverified": "another compiler built them"}


def row_warnings(listing: Listing, builder: Builder) -> Iterator[str]:
    for is_own, slug, table in listing.layers.each():
        gpu, states, gone = table.gpu.as_gpu(), [], []
        for row in table.rows:
            try:
                builds = build_row(builder, listing.space.op, listing.kernels(row, gpu), gpu.arch)
            except LookupError as error:
                gone.append(f"At {describe(row.shape)}, {error}")
            else:
                states.append(freshness(row, [build.result() for build in builds]))
        subject = f"of {len(table.rows)} {'' if is_own else 'shipped '}rows of {slug}/{table.op}"
        if gone:
            yield (
                f"warning: the kernels of {len(gone)} {subject} are gone, so other rows or fallbacks serve their "
                f"calls. {gone[0]}. Or tune them again."
            )
        flags = "--update" if is_own else f"--allow-stale --results {shlex.quote(str(SHIPPED_RESULTS))}"
        for state, cause in _CAUSES.items():
            if count := sum(found == state for found in states):
                yield (
                    f"warning: {count} {subject} are {state}: {cause} since they were measured. "
                    f"Run `tilefit check {flags}` on that card before serving them."
                )
