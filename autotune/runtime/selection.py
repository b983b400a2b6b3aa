"""The one rule that takes a call to a kernel. The package and `tilefit show` both run it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from .signature import Shape, Signature, describe


class NotTunedError(RuntimeError):
    """The package holds no kernel that fits this card or call. The message names the command that adds one."""


class UntunedWarning(UserWarning):
    """A call runs correctly, but on a kernel that was not measured for it."""


class Gpu(NamedTuple):
    name: str
    arch: int  # 90 for compute capability 9.0
    sms: int
    shared_bytes_per_block: int

    @property
    def chip(self) -> tuple[int, ...]:
        """Cards that agree in this can run each other's kernels well."""
        return self[1:]


class Row(NamedTuple):
    up_to: Mapping[str, int]  # one limit for each axis, or in a series for any numbers of the call
    kernel: str


class Group(NamedTuple):
    key: Shape
    rows: Sequence[Row]
    heads: int = 0  # the most that any of the rows was measured with


Series = Sequence[Row]  # kernels that give a row the same bits as each other, in any batch. The last has no limits.


class Catalog(NamedTuple):
    """All that a package knows about one operation."""

    tables: Mapping[Gpu, Sequence[Group]]
    fallbacks: Mapping[int, Sequence[str]]  # by architecture, in the order to try them
    invariant: Mapping[int, Sequence[Series]] = {}  # likewise, for batch_invariant=True


class Choice(NamedTuple):
    kernel: str
    row: Row | None  # None for a fallback
    steps: list[str]  # how the rule got there
    warning: str | None
    card: Gpu | None = None  # whose table has the row


def round_up(rows: Sequence[Row], sizes: Shape, axes: Sequence[str]) -> Row:
    """On each axis in turn, keeps the rows with the least limit that holds the size, or else those with the top one."""
    for axis in axes:
        limits = {row.up_to[axis] for row in rows}
        chosen = min((limit for limit in limits if limit >= sizes[axis]), default=max(limits))
        rows = [row for row in rows if row.up_to[axis] == chosen]
    return rows[0]


def rows_for(groups: Sequence[Group], signature: Signature, key: Shape) -> Group | None:
    """The key's own rows, and its lender's wherever it has none. The group bears the first key that has any."""
    found = [group for serving in signature.serving_keys(key) for group in groups if group.key == serving]
    rows: dict[str, Row] = {}
    for row in (row for group in found for row in group.rows):
        rows.setdefault(describe(row.up_to), row)
    return Group(found[0].key, list(rows.values()), max(group.heads for group in found)) if found else None


def cards_like(cards: Iterable[Gpu], gpu: Gpu) -> list[Gpu]:
    """Those with the same chip. Its own comes first."""
    return sorted((known for known in cards if known.chip == gpu.chip), key=lambda known: known != gpu)


def table_for(catalog: Catalog, signature: Signature, key: Shape, gpu: Gpu, heads: int = 0) -> tuple[Gpu, Group] | None:
    """The first such card that has rows for the key, with those rows.

    A card that was tuned for fewer than `heads` gives way to one that was tuned for more, so that tuning a card for 16
    heads does not hand those kernels a model with 128.
    """
    groups = ((card, rows_for(catalog.tables[card], signature, key)) for card in cards_like(catalog.tables, gpu))
    tables = ((card, group) for card, group in groups if group and group.rows)
    return max(tables, key=lambda table: min(heads, table[1].heads), default=None)


def select(
    catalog: Catalog, signature: Signature, call: Any, gpu: Gpu, broken_constraint: Callable[[str], str | None]
) -> Choice:
    """`broken_constraint(kernel)` names what keeps a kernel from serving this call, if anything does."""
    key = {name: getattr(call, name) for name in signature.keys}
    sizes = {name: getattr(call, name) for name in signature.axes}
    subject = f"{signature.name} at {describe(key)}"
    # The heads belong to the model, and the other sizes change from call to call.
    lasting = ({"heads": call.heads} if signature.tuned and "heads" in signature.names else {}) | key
    fix = f"Run `tilefit tune {signature.name} --shape {describe(lasting)}` on this card, then `tilefit emit`."
    warning: str | None
    if not signature.tuned:
        steps, warning = [f"{signature.name} has nothing to tune"], None
    elif table := table_for(catalog, signature, key, gpu, lasting.get("heads", 0)):
        card, group = table
        row = round_up(group.rows, sizes, signature.axes)
        verb = "rounds up to" if all(sizes[axis] <= row.up_to[axis] for axis in sizes) else "is clamped to"
        steps = [f"{describe(key)} borrows the rows of {describe(group.key)}"] if group.key != key else []
        steps.append(f"{describe(sizes)} {verb} the row {describe(row.up_to)} of {card.name}")
        if not (broken := broken_constraint(row.kernel)):
            borrowed = f"{subject} uses the table of {card.name} on {gpu.name}. {fix}"
            return Choice(row.kernel, row, steps, None if card == gpu else borrowed, card)
        steps.append(f"that row's kernel needs `{broken}`, which this call breaks")
        warning = f"{subject} runs a fallback, because the tuned kernel needs `{broken}`, which this call breaks."
    else:
        steps = [f"{gpu.name} has no row for {describe(key)}"]
        warning = f"{subject} is not tuned for {gpu.name}, and runs a fallback. {fix}"
    for kernel in catalog.fallbacks.get(gpu.arch, ()):
        if not broken_constraint(kernel):
            steps.append(f"the first fallback that fits serves it{', with a warning' if warning else ''}")
            return Choice(kernel, None, steps, warning)
    raise NotTunedError(
        f"this package holds no kernel for {subject} on {gpu.name}. "
        f"Run `tilefit emit --arch sm_{gpu.arch}` to add untuned ones, or `tilefit tune` on this card first."
    )
