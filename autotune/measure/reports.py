"""What the GPU process is asked and what it answers. Nothing here needs torch."""

from pathlib import Path
from typing import NamedTuple

from ..runtime.selection import Gpu
from ..runtime.signature import Shape, describe


class Failure(NamedTuple):
    """Why a candidate is out."""

    reason: str

    @property
    def is_lack_of_memory(self) -> bool:
        return self.reason.startswith("OutOfMemoryError")


class TooLarge(Exception):
    """A shape's tensors do not fit in the GPU's memory."""

    def __init__(self, op: str, shape: Shape) -> None:
        super().__init__(op, shape)

    def __str__(self) -> str:
        op, shape = self.args
        return f"{op} at {describe(shape)} does not fit in the GPU's free memory"


class Crowded(Exception):
    """A worker that shares its GPU has crashed, or run out of time or memory. That may be another's doing."""


class Host(NamedTuple):
    gpu: Gpu
    software: dict[str, str]


class Probe(NamedTuple):
    """One run of the gate."""

    kernel: Path
    shape: Shape
    gaps: bool = False  # on slices of wider tensors


class Timing(NamedTuple):
    time_us: float
    spread_us: float
    chained_us: float | None = None

    @property
    def slower_us(self) -> float:
        """A kernel that leaves SMs free can be slower chained, as its blocks then crowd onto those that were free."""
        return max(self.time_us, self.chained_us or 0)


class Race(NamedTuple):
    """Times that were taken interleaved, and so compare."""

    kernels: list[Timing]
    baseline: Timing
    floor_us: float


class LayerRace(NamedTuple):
    race: Race
    errors: list[float]  # relative L2, for each of the race's kernels
