"""Times the emitted package itself, beside the baseline and the floor."""

from typing import NamedTuple

from ..measure.reports import Race


class Benchmark(NamedTuple):
    race: Race
    error: float
    host_us: float  # of one eager call
    baseline_host_us: float

    def figures(self) -> dict[str, float]:
        [ours], baseline, floor_us = self.race
        times = {**ours._asdict(), "baseline_us": baseline.time_us, "speedup": baseline.time_us / ours.time_us}
        times |= {"floor_us": floor_us, "host_us": self.host_us, "baseline_host_us": self.baseline_host_us}
        return {name: round(value, 3) for name, value in times.items()} | {"error": self.error}
