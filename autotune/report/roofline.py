"""Where each row of a card lies between its memory and its tensor cores."""

from collections.abc import Sequence
from typing import NamedTuple

from ..ops import Operation
from ..tables.format import Result
from ..tables.row_kernels import timed_shape


class Roofline(NamedTuple):
    """A table has no data sheet, so the roofs are the best rates that its own times show."""

    points: dict[str, list[tuple[float, float]]]  # by operation: FLOPs a byte, and TFLOP/s
    terabytes_per_s: float
    teraflops: float


def roofline(tables: Sequence[tuple[Operation, list[Result]]]) -> Roofline | None:
    """None if no row does any arithmetic. A floor that arithmetic sets gives the tensor cores' peak exactly."""
    points: dict[str, list[tuple[float, float]]] = {}
    terabytes_per_s = teraflops = 0.0
    for op, rows in tables:
        for row in rows:
            shape = timed_shape(row)
            flops, traffic = op.flops(shape), op.traffic(shape)
            terabytes_per_s = max(terabytes_per_s, traffic / row.time_us / 1e6)
            if flops > 0:
                points.setdefault(op.name, []).append((flops / traffic, flops / row.time_us / 1e6))
                least_us = row.floor_us if 0 < row.floor_us < row.time_us else row.time_us
                teraflops = max(teraflops, flops / least_us / 1e6)
    return Roofline(points, terabytes_per_s, teraflops) if points else None
