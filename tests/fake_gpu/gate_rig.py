"""The fake rig with the real gate, on CPU tensors. A kernel's `bug` names one of the functions in `bugs`."""

from autotune.measure import gate
from autotune.measure.reports import Failure, Probe
from autotune.ops.problem import problem
from tests.fake_gpu import bugs
from tests.fake_gpu.rig import behaviour, describe_host, heat, identify, identify_gpu, prepare, race, time_us

__all__ = ["describe_host", "heat", "identify_gpu", "prepare", "race", "trial", "verify"]


def verify(op, probes):
    errors = []
    for kernel, shape, gaps in probes:
        function = getattr(bugs, behaviour(identify(kernel)[0]).get("bug", "right"))
        try:
            errors.append(gate.verify(problem(op), bugs.public(function), shape, "cpu", gaps=gaps))
        except gate.Wrong as wrong:
            return Failure(f"wrong: {wrong}")
    return errors[0]


def trial(op, shape, kernel, best_us):
    verdict = verify(op, [Probe(kernel, shape)])
    return verdict if isinstance(verdict, Failure) else time_us(identify(kernel)[0], shape)
