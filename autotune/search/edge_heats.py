"""Times drawn calls of one searched row on the GPU, and gives an edge to each that its kernel loses."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from ..codegen.recipe import CompileError
from ..measure.reports import Failure, TooLarge
from ..runtime.selection import Row, round_up
from ..runtime.signature import Shape, describe
from ..spaces.space import Candidate
from ..tables.format import Result
from ..workloads.calls import is_worth_timing, to_a_tile
from .edges import Heat, Sizes, challenger, from_the_top, next_call, octaves
from .guesses import ESTIMATE, best_estimated, most_like
from .playoff import Judge

LEADERS, NEIGHBOURS, STRANGERS, SEARCHES, FINALISTS = 2, 2, 2, 2, 2  # in a heat, the last of each search
SMALL_FIELD = 24  # so many kernels cost less to race than a wrong guess among them does
MOST_GROWTH = 6  # of the heats, in a range that has cliffs
SUSPECT = 0.08  # the excess of the row's estimate that makes a call worth a heat

Placed = TypeVar("Placed")
Winners = list[tuple[Sizes, Candidate]]


class Tried(NamedTuple):
    """The kernels of one search. There are none if this cache lacks its trials."""

    ranking: list[Candidate]
    failed: list[Candidate]


class Field(NamedTuple):
    """Where the contenders come from."""

    neighbours: Winners  # of the key's rows, on any card
    strangers: Winners  # of the other keys' rows
    searches: Sequence[tuple[Sizes, str]]  # the key's, each with its row's `study`
    tried: Callable[[str], Tried]  # in such a search


class Division(NamedTuple):
    rows: list[Result]  # the edges and then the searched row, or none if no contender is right
    regrets: list[float]  # that are left, at each call that was timed


class Range:
    """The calls that round up to `row`. `lowest` is the least of them."""

    def __init__(self, judge: Judge, row: Result, lowest: Shape, field: Field) -> None:
        self._judge, self._row, self._lowest, self._field = judge, row, lowest, field
        self._space, self._op, self._gpu = judge.space, judge.space.op, judge.worker.host.gpu
        self._limits, self._heats = self._op.sizes(row.shape), list[Heat]()
        self._faulty = set(field.tried(row.study).failed) - {self._kernel(row)}
        self._sound = set[Candidate]()  # those that have passed the gate at both ends of the range
        self._offers: dict[str, list[Candidate]] = {}

    def divide(self, calls: Sequence[Shape], count: int) -> Division:
        """Times `count` of `calls`, and as many more for each that shows a cliff. Up to half are suspected ones."""
        untimed = {tuple(own.items()): call for call in calls if (own := self._op.sizes(call)) != self._limits}
        excess = {place: self._estimated_excess(call) for place, call in untimed.items()}
        suspected = sorted((place for place in excess if excess[place] > SUSPECT), key=excess.__getitem__)
        while len(self._heats) < count * min(1 + len(self._cliffs()), MOST_GROWTH):
            suspected = [place for place in suspected if place in untimed]
            sizes = None if suspected and len(self._heats) % 2 else self._next([*map(dict, untimed)])
            if suspected and not sizes:
                sizes = dict(suspected.pop())
            if not sizes:
                break
            if is_worth_timing(self._op, call := untimed.pop(tuple(sizes.items()))):
                self._run(Heat(call, sizes, {}), self._contenders(call))
            if not self._has_a_right_kernel():
                return Division([], [])
        while (edges := self._edges()) is None:
            if not self._has_a_right_kernel():
                return Division([], [])
        served = ((heat, self._serving(edges, heat.sizes)) for heat in self._heats)
        regrets = [heat.regret(kernel) for heat, kernel in served if kernel in heat.times]
        return Division([*edges, replace(self._row, edges_measured=True)], regrets)

    def _kernel(self, row: Result) -> Candidate:
        return self._space.candidate(row.variant, row.config)

    def _cliffs(self) -> list[Heat]:
        return [heat for heat in self._heats if not heat.suits(self._kernel(self._row))]

    def _next(self, untimed: Sequence[Sizes]) -> Sizes | None:
        """After a cliff inside a tile, the end of that tile, so that its edge can reach there."""
        is_library = self._row.backend == "vendor"
        ends = ({axis: to_a_tile(size) for axis, size in heat.sizes.items()} for heat in self._cliffs())
        if is_library and (end := next((end for end in ends if end in untimed), None)):
            return end
        top = Heat(self._row.shape, self._limits, {self._kernel(self._row): self._row.time_us})
        return next_call(untimed, [top, *self._heats], is_library or bool(self._cliffs()))

    def _offered(self, call: Shape) -> list[Candidate]:
        if (name := describe(call)) not in self._offers:
            self._offers[name] = self._space.offered(call, self._gpu)
        return [kernel for kernel in self._offers[name] if kernel not in self._faulty]

    def _estimated_excess(self, call: Shape) -> float:
        """The share by which the row's kernel is expected to be behind there. That is 0 if it has no estimate."""
        space, own = self._space, self._kernel(self._row)
        if ESTIMATE not in space.variants[own.variant].derived:
            return 0
        kin = (kernel for kernel in self._offered(call) if kernel.variant == own.variant)
        estimates = [space.traits(kernel, call, self._gpu).get(ESTIMATE, 0) for kernel in (own, *kin)]
        return estimates[0] / max(min(estimates), 1) - 1

    def _contenders(self, call: Shape) -> list[Candidate]:
        """All but the row's own must pass the heuristics there. That is how a tile that suits the size gets in."""
        space, sizes = self._space, self._op.sizes(call)
        offered, own = dict.fromkeys(self._offered(call)), self._kernel(self._row)
        found = [] if own in self._faulty else [own]
        if len(offered) <= SMALL_FIELD:
            return [*dict.fromkeys([*found, *offered])]

        def by_distance(places: Iterable[tuple[Sizes, Placed]]) -> list[Placed]:
            return [placed for _, placed in sorted(places, key=lambda one: octaves(sizes, one[0]))]

        def first(kernels: Iterable[Candidate | None], count: int) -> list[Candidate]:
            return [kernel for kernel in dict.fromkeys(kernels) if kernel in offered and kernel not in found][:count]

        leaders = by_distance((heat.sizes, heat.leader) for heat in self._cliffs())
        neighbours, strangers = by_distance(self._field.neighbours), by_distance(self._field.strangers)
        found += first(space.vendors(), len(offered))
        found += first(leaders, LEADERS)
        found += first((most_like(one, [*offered]) for one in [*dict.fromkeys(neighbours)][:NEIGHBOURS]), NEIGHBOURS)
        found += first(strangers, STRANGERS)
        estimating = {variant.name for variant in space.searched if ESTIMATE in variant.derived}
        traits = {one: space.traits(one, call, self._gpu) for one in offered if one.variant in estimating}
        found += first(best_estimated(traits, [*leaders, *neighbours, *strangers]), len(traits))
        rankings = (self._field.tried(study).ranking for study in by_distance(self._field.searches))
        for ranking in itertools.islice(filter(None, rankings), SEARCHES):
            found += first(ranking, FINALISTS)
        return found

    def _run(self, heat: Heat, kernels: Sequence[Candidate]) -> None:
        """Adds the times of those that take the call and have none there, if it fits in memory."""
        space, call, folders = self._space, heat.call, {}
        new = (one for one in kernels if one not in heat.times and not space.broken_constraint(one, call, self._gpu))
        for kernel, build in [(one, self._judge.builder.build(space, one, call, self._gpu.arch)) for one in new]:
            with contextlib.suppress(CompileError):  # another card's, or another form's
                folders[kernel] = build.result().folder
        try:
            outcomes = self._judge.worker.heat(self._op.name, call, [*folders.values()]) if folders else []
        except TooLarge:
            return
        if heat not in self._heats:
            self._heats.append(heat)
        for kernel, outcome in zip(folders, outcomes, strict=True):
            if isinstance(outcome, Failure):
                self._judge.report(kernel, call, outcome)
                self._faulty.add(kernel)
            else:
                heat.times[kernel] = outcome
        self._forget_the_faulty()

    def _forget_the_faulty(self) -> None:
        for heat in self._heats:
            for kernel in self._faulty:
                heat.times.pop(kernel, None)
        self._heats = [heat for heat in self._heats if heat.times]

    def _has_a_right_kernel(self) -> bool:
        """One that is wrong at one call loses all its range, to the best of the others."""
        while self._kernel(self._row) in self._faulty:
            try:
                heir = self._judge.decide(self._row.shape, self._lowest, self._contenders(self._row.shape))
            except TooLarge as error:
                heir = None
                self._judge.say(f"  {error}")
            if not heir:
                return False
            self._row = replace(heir, study=self._row.study, extra=self._row.extra)
            for heat in list(self._heats):
                self._run(heat, [self._kernel(heir)])
        return True

    def _serving(self, edges: Sequence[Result], sizes: Sizes) -> Candidate:
        rows = [Row(self._op.sizes(edge.shape), str(number), self._limits) for number, edge in enumerate(edges)]
        found = round_up([*rows, Row(self._limits, "")], sizes, self._op.signature.axes)
        return self._kernel(edges[int(found.kernel)] if found.within else self._row)

    def _edges(self) -> list[Result] | None:
        """None if a kernel turns out to be wrong meanwhile."""
        edges, faulty = list[Result](), len(self._faulty)
        for heat in from_the_top(self._heats, self._limits):
            self._run(heat, [serving := self._serving(edges, heat.sizes)])
            if len(self._faulty) == faulty and not heat.suits(serving):
                with contextlib.suppress(TooLarge):
                    edges += self._edge_at(heat, serving)
            if len(self._faulty) > faulty:
                return None
        return edges[::-1]

    def _edge_at(self, heat: Heat, serving: Candidate) -> list[Result]:
        """One, if a full race confirms the heat and the winner is right in all of the row's range."""
        judge, best = self._judge, challenger(heat, self._heats, self._limits)
        edge = judge.decide(heat.call, heat.call, [serving], [best], holder=serving)
        if not edge or self._kernel(edge) != best:
            return []
        is_taken = not self._space.broken_constraint(best, self._row.shape, self._gpu)
        if best in self._sound or judge.is_right(best, self._row.shape if is_taken else heat.call, self._lowest):
            if is_taken:
                self._sound.add(best)
            return [replace(edge, edge=True)]
        self._faulty.add(best)
        self._forget_the_faulty()
        return []
