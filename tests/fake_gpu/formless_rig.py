"""The fake rig for an operation with no dtype. A kernel's `us_with` has other times, by the shape's lengths."""

import re

from autotune.measure.reports import Race, Timing
from tests.fake_gpu.rig import ERROR, SPREAD_US, behaviour, describe_host, identify_gpu, note, prepare

__all__ = ["describe_host", "heat", "identify_gpu", "prepare", "race", "trial", "verify"]


def time_us(kernel, shape):
    entry = behaviour(re.search(r"plan of (\S+),", (kernel / "plan.py").read_text())[1])
    return entry.get("us_with", {}).get(shape.get("lengths"), entry.get("us", 50.0))


def verify(op, probes):
    return ERROR


def trial(op, shape, kernel, best_us):
    note("trial", **shape)
    return time_us(kernel, shape)


def heat(op, shape, kernels):
    return [time_us(kernel, shape) for kernel in kernels]


def race(op, shape, kernels, reader, baseline):
    note("race", **shape)
    return Race([Timing(time_us(kernel, shape), SPREAD_US) for kernel in kernels], Timing(99.0, SPREAD_US), 1.0)
