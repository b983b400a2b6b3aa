"""Verifies a kernel over a range other than the one that its play-off assumed."""

from ..codegen.recipe import CompileError
from ..measure.reports import Failure
from ..runtime.signature import Shape, describe
from ..spaces.space import Candidate
from ..tables.rows import build_forms
from ..tables.served import served_probes
from .playoff import Judge


def is_right(judge: Judge, candidate: Candidate, shape: Shape, lowest: Shape) -> bool:
    """Whether it passes the gate at both ends of `lowest` to `shape`, in every form. Says why not."""
    op, gpu = judge.space.op, judge.worker.host.gpu
    try:
        kernels = [build.result() for build in build_forms(judge.builder, judge.space, candidate, shape, gpu.arch)]
        verdict = judge.worker.verify(op.name, served_probes(op, kernels, shape, lowest, gpu))
    except CompileError as error:
        verdict = Failure(f"does not compile: {error}")
    if isinstance(verdict, Failure):
        judge.say(f"  {candidate} is out at {describe(shape)}: {verdict.reason}")
    return not isinstance(verdict, Failure)
