"""Times the emitted package itself, beside the baseline, the floor and other libraries."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..measure.reports import Race

MOST_PEER_ERROR = 0.2  # relative L2. FlashMLA with an e4m3 query is off by 0.05 to 0.09.


class PeerResult(NamedTuple):
    name: str
    status: str  # timed, wrong, missing, declined or failed
    detail: str = ""
    time_us: float | None = None
    error: float | None = None
    our_error: float | None = None  # on the same inputs
    chained_us: float | None = None


class LayerTime(NamedTuple):
    time_us: float
    spread_us: float
    error: float  # relative L2, on the tokens that were checked
    chained_us: float | None = None  # of a decode step
    floor_us: float | None = None  # of a sparse layer, like the baseline
    baseline_us: float | None = None

    def figures(self) -> dict[str, float | None]:
        times = {**self._asdict(), "speedup": self.baseline_us and self.baseline_us / self.time_us}
        return {name: value and round(value, 3) for name, value in times.items()} | {"error": self.error}


class Benchmark(NamedTuple):
    race: Race
    error: float
    host_us: float  # of one eager call
    baseline_host_us: float
    peers: Sequence[PeerResult] = ()

    def figures(self) -> dict[str, float]:
        [ours], baseline, floor_us = self.race
        times = {**ours._asdict(), "baseline_us": baseline.time_us, "speedup": baseline.time_us / ours.time_us}
        times |= {"floor_us": floor_us, "host_us": self.host_us, "baseline_host_us": self.baseline_host_us}
        return {name: round(value, 3) for name, value in times.items()} | {"error": self.error}

    def peer_figures(self) -> dict[str, Any]:
        times = {peer.name: peer.time_us for peer in self.peers if peer.time_us}
        best = min(times, key=times.__getitem__, default=None)
        gain = None if best is None else round(times[best] / self.race.kernels[0].time_us, 3)
        return {"peers": [peer._asdict() for peer in self.peers], "best_peer": best, "peer_speedup": gain}
