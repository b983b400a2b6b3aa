"""Says which rows of a package no longer have the kernel that was measured."""

import shlex
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future

from ..codegen.kernel import Kernel
from ..paths import SHIPPED_RESULTS
from ..runtime.selection import Gpu
from ..runtime.signature import describe
from ..tables.format import Result
from ..tables.overlay import Layers
from ..tables.rows import freshness

_CAUSES = {"stale": "their code has changed", "unverified": "another compiler built them"}


def row_warnings(layers: Layers, builds_of: Callable[[Result, Gpu], Iterable[Future[Kernel]]]) -> Iterator[str]:
    """`builds_of` raises LookupError for a row whose kernel is gone."""
    for is_own, slug, table in layers.each():
        states, gone = [], []
        for row in table.rows:
            try:
                builds = builds_of(row, table.gpu.as_gpu())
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
