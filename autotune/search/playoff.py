"""Re-times the best few side by side, and gives the row to one that is right over its whole range."""

import itertools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from ..codegen.builder import Builder
from ..codegen.kernel import Kernel
from ..codegen.recipe import CompileError
from ..measure.reports import Failure, Probe, Race, Timing
from ..measure.worker import Worker
from ..runtime.signature import Shape, describe
from ..spaces.space import Candidate, Space
from ..tables.format import Result
from ..tables.rows import build_forms, measured, probes
from ..tables.served import further_probes, served_probes
from .trials import FINALISTS

LEAST_MARGIN = 0.004  # of the best time: closer than this is a tie even where the spread is smaller
# Cards of one model disagree by this share, and this much more, on which of two kernels is faster.
HOLDERS_MARGIN, HOLDERS_US = 0.03, 0.1
CHAINED_SHARE = 0.2  # of a score
MOST_TRADED = 0.01  # of the best time: the most that a better chained time may cost


def pick(
    timings: dict[Candidate, Timing], incumbents: Sequence[Candidate], holder: Candidate | None = None
) -> Candidate:
    """The slower of a kernel's two times decides, but for the last percent.

    A challenger must win by more than the spread. `holder` has won this row before, and keeps it unless it is clearly
    beaten.
    """
    best = min(timings.values(), key=lambda timing: timing.slower_us)
    if holder in timings and timings[holder].slower_us <= best.slower_us * (1 + HOLDERS_MARGIN) + HOLDERS_US:
        return holder
    noise = max(best.spread_us, LEAST_MARGIN * best.slower_us)
    scores = {
        candidate: (1 - CHAINED_SHARE) * one.slower_us + CHAINED_SHARE * (one.chained_us or one.time_us)
        for candidate, one in timings.items()
        if one.slower_us <= best.slower_us + max(noise, MOST_TRADED * best.slower_us)
    }
    leader = min(scores, key=scores.__getitem__)
    return next((c for c in incumbents if c in scores and scores[c] <= scores[leader] + noise), leader)


@dataclass(frozen=True)
class Judge:
    space: Space
    builder: Builder
    worker: Worker
    say: Callable[[str], None]

    def play_off(
        self,
        shape: Shape,
        lows: Sequence[Shape],
        incumbents: Sequence[Candidate],
        ranking: list[Candidate],
        holder: Candidate | None = None,
    ) -> Result | None:
        """Decides among the best of a search. The row is right down to each of `lows`, and is meant for the first."""
        (lowest, *others), gpu, finalists = lows, self.worker.host.gpu, ranking[:FINALISTS]

        def holds(candidate: Candidate) -> bool:
            return all(self.is_right(candidate, shape, low) for low in lows)

        if row := self.decide(shape, lowest, incumbents, finalists, holder=holder):
            winner = self.space.candidate(row.variant, row.config)
            # The configs of a variant share its bugs, so wrong finalists may have crowded out a right runner-up.
            fair = winner in finalists or finalists == ranking or holds(finalists[0])
            if fair and all(self.is_right(winner, shape, low) for low in others):
                return row
        for candidate in ranking:
            build_forms(self.builder, self.space, candidate, shape, gpu.arch)
        valid = [c for c in incumbents if not self.space.broken_constraint(c, shape, gpu)]
        finalists = list(itertools.islice(filter(holds, ranking), FINALISTS))
        return self.decide(shape, lowest, list(filter(holds, valid)), finalists, holder=holder)

    def decide(
        self,
        shape: Shape,
        lowest: Shape,
        incumbents: Sequence[Candidate],
        challengers: Sequence[Candidate] = (),
        holder: Candidate | None = None,
    ) -> Result | None:
        """The row that serves `lowest` to `shape`, or None if nothing is right there. Earlier incumbents win ties."""
        op, gpu = self.space.op, self.worker.host.gpu
        valid = (
            c for c in dict.fromkeys([*incumbents, *challengers]) if not self.space.broken_constraint(c, shape, gpu)
        )
        builds = {candidate: build_forms(self.builder, self.space, candidate, shape, gpu.arch) for candidate in valid}
        field = {}
        for candidate, (build, *_) in builds.items():
            if self._gate(candidate, shape, [build], lambda kernels: [Probe(kernels[0].folder, shape)]) is not None:
                field[candidate] = build.result().folder
        race = self.worker.race(op.name, shape, list(field.values())) if field else None
        if isinstance(race, Failure):  # one of them fails only under load
            for candidate, folder in list(field.items()):
                if isinstance(alone := self.worker.race(op.name, shape, [folder]), Failure):
                    self.report(candidate, shape, alone)
                    del field[candidate]
            race = self.worker.race(op.name, shape, list(field.values()))
        if not isinstance(race, Race):
            return None
        timings = dict(zip(field, race.kernels, strict=True))
        vendors = [timings[vendor].slower_us for vendor in self.space.vendors() if vendor in timings]
        if holder in timings and min(vendors, default=math.inf) < timings[holder].slower_us:
            holder = None  # no row may be slower than the library that it replaces

        def whole_range(kernels: list[Kernel]) -> list[Probe]:
            return [*probes(op, kernels, shape, lowest), *further_probes(op, kernels[0], shape, gpu)]

        while timings:
            winner = pick(timings, incumbents, holder)
            error = self._gate(winner, shape, builds[winner], whole_range)
            if error is not None:
                backend, kernels = self.space.variants[winner.variant].backend, [b.result() for b in builds[winner]]
                row = Result(dict(shape), winner.variant, backend, winner.config, 0, 0, 0)
                return measured(row, kernels, race, list(field).index(winner), error)
            del timings[winner]
        return None

    def is_right(self, candidate: Candidate, shape: Shape, lowest: Shape) -> bool:
        """Whether it passes the gate at both ends of what it takes from `lowest` to `shape`, in every form."""
        op, gpu = self.space.op, self.worker.host.gpu
        builds = build_forms(self.builder, self.space, candidate, shape, gpu.arch)
        error = self._gate(candidate, shape, builds, lambda kernels: served_probes(op, kernels, shape, lowest, gpu))
        return error is not None

    def report(self, candidate: Candidate, shape: Shape, failure: Failure) -> None:
        self.say(f"  {candidate} is out at {describe(shape)}: {failure.reason}")

    def _gate(
        self,
        candidate: Candidate,
        shape: Shape,
        builds: Sequence[Future[Kernel]],
        probes_of: Callable[[list[Kernel]], list[Probe]],
    ) -> float | None:
        """The error, if it compiles and passes. Otherwise says why not."""
        try:
            verdict = self.worker.verify(self.space.op.name, probes_of([build.result() for build in builds]))
        except CompileError as error:
            verdict = Failure(f"does not compile: {error}")
        if isinstance(verdict, Failure):
            self.report(candidate, shape, verdict)
            return None
        return verdict
