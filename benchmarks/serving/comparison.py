"""Sets our figures beside stock's, and each ratio beside its target."""

import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

from .timing import PERCENTILES
from .workloads import Sizes

Results = dict[str, Any]  # of one engine, by job
DECODE_GAINS, STEP_GAIN, TRACE_GAIN, MOST_ERROR, LEAST_MEMORY = {1: 1.43, 8: 1.33, 32: 1.19}, 1.1, 1.25, 1.1, 0.99
TINY_MLPS = (
    "This is one rank of eight, with tiny MLPs and no all-reduce. "
    "A real model gains the milliseconds, and not the ratios."
)


class Row(NamedTuple):
    what: str
    stock: float | None
    ours: float | None
    target: float | None
    is_speed: bool = False  # then the ratio is stock's time over ours, and otherwise our figure over stock's
    is_ceiling: bool = False

    @property
    def ratio(self) -> float | None:
        if not (self.stock and self.ours):
            return None
        return self.stock / self.ours if self.is_speed else self.ours / self.stock

    def __str__(self) -> str:
        figures = "".join(f"{'-' if x is None else format(x, '.0f' if x >= 1000 else '#.4g'):>10}" for x in self[1:3])
        ratio, verdict = self.ratio, ""
        if ratio is None:
            return f"{self.what:<52}{figures}  not measured"
        if self.target:
            is_met = ratio <= self.target if self.is_ceiling else ratio >= self.target
            verdict = f"  {'<=' if self.is_ceiling else '>='} {self.target:.2f}  {'met' if is_met else 'MISSED'}"
        return f"{self.what:<52}{figures}{ratio:>8.3f}{verdict}"


def job_name(*job: object) -> str:
    return " ".join(map(str, job))


def rows(variant: str, sizes: Sizes, stock: Results, ours: Results) -> Iterator[Row]:
    """bf16 has the stated gains. The other parts of models must not be slower, and the whole one has no target."""

    def both(job: str, *keys: str | int) -> tuple[Any, Any]:
        found = [stock.get(job), ours.get(job)]
        for key in keys:
            found = [one and one[key] for one in found]
        return found[0], found[1]

    def gain(stated: float | None, otherwise: float | None = 1.0) -> float | None:
        return {"bf16": stated, "whole": None}.get(variant, otherwise)

    for batch, length in sizes.decodes:
        times = both(job_name("decode", batch, length))
        yield Row(f"decode of {batch} at length {length}, ms", *times, gain(DECODE_GAINS.get(batch)), True)
    times = both(job_name("mixed", *sizes.decodes[-1], sizes.joining))
    yield Row(f"{sizes.decodes[-1][0]} decodes and a prompt of {sizes.joining}, ms", *times, gain(STEP_GAIN), True)
    for length in sizes.prefills:
        yield Row(f"a prompt of {length}, ms", *both(job_name("prefill", length)), gain(STEP_GAIN), True)
    rates = []
    for at_once, count in sizes.traces:
        job = job_name("trace", at_once, count)
        rates.append(both(job, "tokens_a_second"))
        yield Row(f"{count} requests, {at_once} at once: tokens a second", *rates[-1], gain(None))
        for key, what in (("first", "time to first token"), ("between", "time between tokens")):
            for index, percentile in enumerate(PERCENTILES):
                yield Row(f"  {what}, p{percentile}, ms", *both(job, key, index), gain(1.0, None), True)
    means = [statistics.geometric_mean(one) if all(one) else None for one in zip(*rates, strict=True)]
    yield Row("tokens a second, geometric mean", means[0], means[1], gain(TRACE_GAIN))
    yield Row("logits' RMS error", *both("error"), MOST_ERROR, is_ceiling=True)
    if any(spare := both("spare_bytes")):
        yield Row("memory left for the cache, estimated, GiB", *(one and one / 2**30 for one in spare), LEAST_MEMORY)
    else:
        yield Row("tokens in the cache, as vLLM sized it", *both("started", "cache"), LEAST_MEMORY)
    yield Row("start-up, s", *both("started", "seconds"), 1.0, True)


def table(variant: str, sizes: Sizes, stock: Results, ours: Results) -> str:
    backends = [" ".join(one.get("started", {}).get("backends", ["none"])) for one in (stock, ours)]
    head = f"{' against '.join(reversed(backends)):<52}{'stock':>10}{'ours':>10}{'ratio':>8}  target"
    return "\n".join([head, *map(str, rows(variant, sizes, stock, ours)), *([] if variant == "whole" else [TINY_MLPS])])
