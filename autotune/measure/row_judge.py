"""The parent's side of measuring a stored row again."""

from collections.abc import Iterator, Sequence

from ..codegen.builder import Builder
from ..codegen.kernel import Kernel
from ..ops import Operation, Use
from ..tables.format import Result, Table
from ..tables.row_kernels import Spaces
from ..tables.rows import lowest_served, measured
from ..tables.searched import owner_of
from ..tables.served import served_probes
from ..tables.store import Results
from .layer_judge import LayerJudge
from .reports import Failure
from .worker import Worker


class RowJudge:
    def __init__(self, spaces: Spaces, results: Results, builder: Builder, worker: Worker) -> None:
        self._worker, self._layer = worker, LayerJudge(spaces, results, builder, worker)

    def measurements(
        self, op: Operation, table: Table, row: Result, kernels: Sequence[Kernel]
    ) -> Iterator[Result | Failure]:
        """The gate, and then `row` with new times as often as they are asked for. Raises TooLarge."""
        if op.use is Use.LAYER:
            yield from self._layer.measurements(row)
            return
        searched = (other.shape for other in table.rows if not other.edge)
        lowest = lowest_served(op, owner_of(op, row, table.rows).shape, searched)
        error = self._worker.verify(op.name, served_probes(op, kernels, row.shape, lowest, self._worker.host.gpu))
        while not isinstance(error, Failure):
            race = self._worker.race(op.name, row.shape, [kernels[0].folder])
            yield race if isinstance(race, Failure) else measured(row, kernels, race, 0, error)
        yield error
