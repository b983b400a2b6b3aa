"""One operation's kernels in a package: which of them serves a call, and how much scratch any may take."""

import inspect
import itertools
import math
import sys
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from .declare import Op
from .invariance import BrokenConstraint, largest_piece, select_invariant, series_for
from .plans import load_plan
from .selection import GONE, Catalog, Gpu, UntunedWarning, cards_like, rows_serving, select
from .signature import Shape, Signature
from .symbols import keep_between, value_of

MOST_SMS, MOST_SHARED_BYTES = 256, 256 << 10  # above any card that a fallback may meet


class Wishes(NamedTuple):
    batch_invariant: bool = False
    kernel: str = ""  # it serves wherever it fits
    warns: bool = True


NO_WISHES = Wishes()


class Dispatcher:
    """A kernel's name is its folder under `kernels`."""

    def __init__(self, op: Signature, catalog: Catalog, kernels: Path) -> None:
        assert isinstance(op, Op)
        self.op, self.catalog, self.kernels = op, catalog, kernels
        self._warned: set[str] = set()

    def choose(self, call: Any, gpu: Gpu, wishes: Wishes = NO_WISHES, unfit: Mapping[Path, str] = {}) -> Path:
        """Where the call has Symbols, the choice holds for all the numbers that pass its guards."""

        def broken(kernel: str, call: Any = call) -> str | None:
            return unfit.get(self.kernels / kernel) or self._broken_on(gpu)(kernel, call)

        if wishes.batch_invariant:
            return self.kernels / select_invariant(self.catalog, self.op, call, gpu, broken)
        if wishes.kernel and not broken(wishes.kernel):
            return self.kernels / wishes.kernel
        self._keep_between_rows(call)
        choice = select(self.catalog, self.op, call, gpu, broken)
        if wishes.warns and choice.warning and choice.warning not in self._warned:
            self._warned.add(choice.warning)
            warnings.warn(choice.warning, UntunedWarning, stacklevel=_levels_to_the_caller())
        return self.kernels / choice.kernel

    def _keep_between_rows(self, call: Any) -> None:
        """Adds guards that keep the call's key and the rows' limits on either side of it."""
        op, tables = self.op, (*self.catalog.tables.values(), *self.catalog.own.values())
        for name in (*op.keys, *{"heads"} & {*op.names}) if op.tuned else ():
            keep_between(size := getattr(call, name), value_of(size), value_of(size))
        keys = op.serving_keys({name: value_of(getattr(call, name)) for name in op.keys})
        rows = [row for groups in tables for group in groups if group.key in keys for row in group.rows]
        for axis in op.axes:
            limits, size = {row.up_to[axis] for row in rows}, value_of(getattr(call, axis))
            low = max((limit + 1 for limit in limits if limit < size), default=0)
            keep_between(getattr(call, axis), low, min((limit for limit in limits if limit >= size), default=math.inf))

    def has_rows(self, gpu: Gpu) -> bool:
        """Whether they were measured on that card, or on one like it."""
        return any(
            tables[card] for tables in (self.catalog.tables, self.catalog.own) for card in cards_like(tables, gpu)
        )

    def standing(self, sizes: Shape, gpu: Gpu) -> int:
        """How well those sizes are tuned. The user's rows rank above shipped ones, and this card's above others."""
        ranks = (
            1 + (card == gpu) + 2 * is_own
            for is_own, tables in enumerate((self.catalog.tables, self.catalog.own))
            for card in cards_like(tables, gpu)
            if any(sizes.items() <= group.key.items() for group in tables[card])
        )
        return max(ranks, default=0)

    def lacks_own_kernel(self, key: Shape) -> bool:
        """Whether any of the user's rows has no kernel in the form of that key."""
        groups = (group for groups in self.catalog.own.values() for group in groups if group.key == key)
        return any(row.kernel == GONE for group in groups for row in group.rows)

    def invariant_piece(self, call: Any, gpu: Gpu) -> Any:
        """As much of a batch-invariant call as one launch takes."""
        series = series_for(self.catalog, self.op, call, gpu, self._broken_on(gpu))
        return largest_piece(series, self.op, call, self._broken_on(gpu)) if series else call

    def _broken_on(self, gpu: Gpu) -> BrokenConstraint:
        return lambda kernel, call: load_plan(self.kernels / kernel).broken_constraint(call, gpu)

    def scratch_bytes(self, shape: Shape, batch_invariant: bool = False) -> int:
        """The most that any kernel which could serve this shape takes, on any card of the package."""
        call, open_sizes = self.op.dense_call(**shape), self.op.open_sizes
        if batch_invariant and any(self.catalog.invariant.values()):
            return max(self._invariant_scratch_bytes(call), default=0)
        uses: list[tuple[str, Gpu]] = []
        cards = {*self.catalog.tables, *self.catalog.own}
        for gpu in cards | {card._replace(name="one that borrows") for card in cards}:
            rows = rows_serving(self.catalog, self.op, call, gpu)
            uses += [(found.row.kernel, gpu) for found in rows if found.row.kernel != GONE]
        for arch, fallbacks in self.catalog.fallbacks.items():
            uses += itertools.product({row.kernel for row in fallbacks}, _any_cards(arch))
        plans = {kernel: load_plan(self.kernels / kernel) for kernel in dict(uses)}
        # A kernel may take only the smaller values of an open size, and so it counts if it takes the least.
        least, most = call._replace(**dict.fromkeys(open_sizes, 1)), call._replace(**open_sizes)
        fitting = ((plans[kernel], gpu) for kernel, gpu in uses if not plans[kernel].broken_constraint(least, gpu))
        return max((plan.allocation(most, gpu) for plan, gpu in fitting), default=0)

    def _invariant_scratch_bytes(self, call: Any) -> Iterator[int]:
        """Every series counts, because a layout that is not dense may be served by a later one."""
        for arch, listed in self.catalog.invariant.items():
            for series, gpu in itertools.product(listed, _any_cards(arch)):
                broken = self._broken_on(gpu)
                piece = largest_piece(series, self.op, call, broken)
                plans = (load_plan(self.kernels / row.kernel) for row in series if not broken(row.kernel, piece))
                yield from (plan.allocation(piece, gpu) for plan in plans)


def _any_cards(arch: int) -> list[Gpu]:
    return [Gpu("any", arch, sms, MOST_SHARED_BYTES) for sms in range(1, MOST_SMS + 1)]


def _levels_to_the_caller() -> int:
    """Of the package, or of its layer. Traced code has no file."""
    own = str(Path(__file__).parents[1]), "<", *getattr(sys.modules.get("torch"), "__path__", ())
    return next((i for i, frame in enumerate(inspect.stack(0)) if not frame.filename.startswith(own)), 1)
