"""Re-times the best few side by side, and gives the row to one that is right over its whole range."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..codegen.builder import Builder
from ..codegen.recipe import CompileError
from ..measure.reports import Failure, Probe, Race, Timing
from ..measure.worker import Worker
from ..runtime.signature import Shape, describe
from ..spaces.space import Candidate, Space
from ..tables.format import Result
from ..tables.rows import build_forms, measured, probes

LEAST_MARGIN = 0.004  # of the best time: closer than this is a tie even where the spread is smaller
CHAINED_SHARE = 0.2  # of a score
MOST_TRADED = 0.01  # of the best serial time: the most that a better chained time may cost


def pick(timings: dict[Candidate, Timing], incumbents: Sequence[Candidate], margin: float = LEAST_MARGIN) -> Candidate:
    """The serial time decides, but for the last percent. A challenger must win by more than the spread."""
    best = min(timings.values(), key=lambda timing: timing.time_us)
    noise = max(best.spread_us, margin * best.time_us)
    scores = {
        candidate: serial + CHAINED_SHARE * ((chained or serial) - serial)
        for candidate, (serial, _, chained) in timings.items()
        if serial <= best.time_us + max(noise, MOST_TRADED * best.time_us)
    }
    leader = min(scores, key=scores.__getitem__)
    return next((c for c in incumbents if c in scores and scores[c] <= scores[leader] + noise), leader)


@dataclass(frozen=True)
class Judge:
    space: Space
    builder: Builder
    worker: Worker
    say: Callable[[str], None]

    def decide(
        self,
        shape: Shape,
        lowest: Shape,
        incumbents: Sequence[Candidate],
        challengers: Sequence[Candidate] = (),
        margin: float = LEAST_MARGIN,
    ) -> Result | None:
        """The row that serves `lowest` to `shape`, or None if nothing is right there. Earlier incumbents win ties."""
        op, gpu = self.space.op, self.worker.host.gpu
        valid = (
            c for c in dict.fromkeys([*incumbents, *challengers]) if not self.space.broken_constraint(c, shape, gpu)
        )
        builds = {candidate: build_forms(self.builder, self.space, candidate, shape, gpu.arch) for candidate in valid}
        field = {}
        for candidate, (build, *_) in builds.items():
            try:
                verdict = self.worker.verify(op.name, [Probe(build.result().folder, shape)])
            except CompileError as failure:
                verdict = Failure(f"does not compile: {failure}")
            if self._passes(candidate, shape, verdict):
                field[candidate] = build.result().folder
        race = self.worker.race(op.name, shape, list(field.values())) if field else None
        if isinstance(race, Failure):  # one of them fails only under load
            alone = {candidate: self.worker.race(op.name, shape, [folder]) for candidate, folder in field.items()}
            field = {c: folder for c, folder in field.items() if self._passes(c, shape, alone[c])}
            race = self.worker.race(op.name, shape, list(field.values()))
        if not isinstance(race, Race):
            return None
        timings = dict(zip(field, race.kernels, strict=True))
        while timings:
            winner = pick(timings, incumbents, margin)
            try:
                kernels = [build.result() for build in builds[winner]]
                error = self.worker.verify(op.name, probes(op, kernels, shape, lowest))
            except CompileError as failure:
                error = Failure(str(failure))
            if not isinstance(error, Failure):
                backend = self.space.variants[winner.variant].backend
                row = Result(dict(shape), winner.variant, backend, winner.config, 0, 0, 0)
                return measured(row, kernels, race, list(field).index(winner), error)
            self._passes(winner, shape, error)
            del timings[winner]
        return None

    def _passes(self, candidate: Candidate, shape: Shape, verdict: object) -> bool:
        if isinstance(verdict, Failure):
            self.say(f"  {candidate} is out at {describe(shape)}: {verdict.reason}")
        return not isinstance(verdict, Failure)
