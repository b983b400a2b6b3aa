"""Which searched row a call or an edge belongs to."""

from collections.abc import Iterable, Sequence

from ..ops import Operation
from ..runtime.selection import Row, round_up
from ..runtime.signature import Shape, describe
from .format import Result


def searched_rows(key: Shape, rows: Iterable[Result]) -> list[Result]:
    return [row for row in rows if not row.edge and key.items() <= row.shape.items()]


def owners(op: Operation, shapes: Iterable[Shape], searched: Sequence[Result]) -> list[Result]:
    """The row that each shape rounds up to, whatever their keys are. Of equal rows it is the first."""
    rows = [Row(op.sizes(row.shape), str(number)) for number, row in enumerate(searched)]
    return [searched[int(round_up(rows, op.sizes(shape), op.signature.axes).kernel)] for shape in shapes]


def owner_of(op: Operation, row: Result, rows: Iterable[Result]) -> Result:
    """A row is its own, unless it is an edge and its key has a searched row among `rows`."""
    searched = searched_rows(op.key(row.shape), rows) if row.edge else []
    return owners(op, [row.shape], searched)[0] if searched else row


def owner_of_each(op: Operation, rows: Sequence[Result]) -> list[Result]:
    """As `owner_of`, with one look at each key's searched rows."""
    found, edges = list(rows), dict[str, dict[int, Shape]]()
    for place, row in enumerate(rows):
        if row.edge:
            edges.setdefault(describe(op.key(row.shape)), {})[place] = row.shape
    for shapes in edges.values():
        if searched := searched_rows(op.key(rows[min(shapes)].shape), rows):
            for place, owner in zip(shapes, owners(op, shapes.values(), searched), strict=True):
                found[place] = owner
    return found
