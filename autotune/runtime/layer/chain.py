"""A layer's call as stages in order, some runs of which one fused stage can replace. Nothing here needs torch."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from ..dispatch import Wishes


class Stage(NamedTuple):
    name: str
    op: str  # the operation for which a row of the layer can choose a kernel, if there is one
    run: Callable[[Any], None]  # takes the call's Step, and leaves what it makes there


def stage(op: str = "") -> Callable[[Callable[[Any], None]], Stage]:
    return lambda run: Stage(run.__name__, op, run)


class Chain:
    def __init__(
        self, *stages: Stage, fusions: Mapping[Stage, tuple[Stage, ...]] = {}, brings: Mapping[Stage, Stage] = {}
    ) -> None:
        """A fusion may replace another, and may bring one that does its work elsewhere in the chain."""
        self.stages, self.fusions, self._brings = stages, fusions, brings

    def arranged(self, chosen: Collection[str]) -> list[Stage]:
        """A fusion that is chosen takes the place of the first stage that it replaces."""
        stages = list(self.stages)
        chosen = {*chosen, *(brought.name for fused, brought in self._brings.items() if fused.name in chosen)}
        for fused, replaced in self.fusions.items():
            if fused.name in chosen:
                stages = [fused if one == replaced[0] else one for one in stages if one not in replaced[1:]]
        return stages

    def run(self, step: Any, chosen: Mapping[str, str] = {}) -> None:
        """`chosen` has a kernel for some of the stages. An empty name leaves the choice to the operation."""
        for one in self.arranged(chosen):
            step.program.wishes = Wishes(kernel=chosen.get(one.name, ""))
            one.run(step)
