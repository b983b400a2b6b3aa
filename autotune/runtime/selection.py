"""The one rule that takes a call to a kernel. The package and `tilefit show` both run it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from .signature import Shape, Signature, describe
from .symbols import value_of

ARCHS = (80, 86, 87, 89, 90, 100, 103, 120, 121)  # those that tilefit compiles for
GONE = ""  # in place of a row's kernel that could no longer be built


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
    up_to: Mapping[str, int]  # one limit for each axis, or in a series or a fallback for any numbers of the call
    kernel: str
    within: Mapping[str, int] | None = None  # in an edge: the limits of the searched row whose calls it takes some of

    def holds(self, call: Any) -> bool:
        return all(getattr(call, name) <= most for name, most in self.up_to.items())


class Group(NamedTuple):
    key: Shape
    rows: Sequence[Row]
    heads: int = 0  # the most that any of the rows was measured with
    donor: Shape | None = None  # the key that the rows were measured for, if this one inherits them

    @property
    def tuned_key(self) -> Shape:
        return self.donor or self.key


Tables = Mapping[Gpu, Sequence[Group]]
Series = Sequence[Row]  # kernels that give a row the same bits as each other, in any batch. The last has no limits.


class Catalog(NamedTuple):
    """All that a package knows about one operation."""

    tables: Tables  # those that ship with tilefit
    fallbacks: Mapping[int, Sequence[Row]]  # by architecture, in the order to try them
    invariant: Mapping[int, Sequence[Series]] = {}  # likewise, for batch_invariant=True
    own: Mapping[Gpu, Sequence[Group]] = {}  # the user's, which lie over `tables`


class Found(NamedTuple):
    """A row, and where it stands."""

    row: Row
    group: Group
    card: Gpu
    is_own: bool


class Choice(NamedTuple):
    kernel: str
    found: Found | None  # None for a fallback
    steps: list[str]  # how the rule got there
    warning: str | None


def distance(limit: int, size: int) -> tuple[bool, int]:
    """Orders the limits of one axis: those that hold the size from the least up, then the others from the top down."""
    return limit < size, abs(limit - size)


def _distances(row: Row, sizes: Shape, axes: Iterable[str]) -> list[tuple[bool, int]]:
    return [distance(row.up_to[axis], sizes[axis]) for axis in axes]


def takes(edge: Row, searched: Row, sizes: Shape) -> bool:
    """Whether that edge may have a call that rounds up to `searched`.

    Where both have one limit, it may have any size, clamped ones too. Past that limit, it has only sizes past it.
    """
    limits = ((sizes[axis], edge.up_to[axis], top) for axis, top in searched.up_to.items())
    return edge.within == searched.up_to and all(
        own == top or (size <= own and (size > top) == (own > top)) for size, own, top in limits
    )


def round_up(rows: Sequence[Row], sizes: Shape, axes: Sequence[str]) -> Row:
    """On each axis in turn, keeps the searched rows with the least limit that holds the size, or else the top one.

    Of the edges of the row that is left, the nearest that may have the call then takes it.
    """

    def distances(row: Row) -> list[tuple[bool, int]]:
        return _distances(row, sizes, axes)

    searched = min((row for row in rows if not row.within), key=distances)
    return min((row for row in rows if row.within and takes(row, searched, sizes)), key=distances, default=searched)


def cards_like(cards: Iterable[Gpu], gpu: Gpu) -> list[Gpu]:
    """Those with the same chip. Its own comes first."""
    return sorted((known for known in cards if known.chip == gpu.chip), key=lambda known: known != gpu)


def _rows_on(tables: Tables, is_own: bool, signature: Signature, key: Shape, card: Gpu) -> list[Found]:
    """The key's rows, and then its lender's."""
    keys = signature.serving_keys(key)
    groups = sorted((group for group in tables.get(card, ()) if group.key in keys), key=lambda group: group.key != key)
    return [Found(row, group, card, is_own) for group in groups for row in group.rows]


def _heads_met(rows: Sequence[Found], heads: int) -> int:
    return min(heads, max(one.group.heads for one in rows))


def table_for(tables: Tables, is_own: bool, signature: Signature, key: Shape, gpu: Gpu, heads: int) -> list[Found]:
    """The rows of the first such card that has any for the key.

    A card that was tuned for fewer than `heads` gives way to one that was tuned for more, so that tuning a card for 16
    heads does not hand those kernels a model with 128.
    """
    cards = (_rows_on(tables, is_own, signature, key, card) for card in cards_like(tables, gpu))
    return max(filter(None, cards), key=lambda rows: _heads_met(rows, heads), default=[])


def _gap(found: Found) -> tuple[int, int]:
    """On a lone axis: the sizes of the searched rows below a row, and at or above it."""
    [size], searched = found.row.up_to.values(), [max(row.up_to.values()) for row in found.group.rows if not row.within]
    below, above = [at for at in searched if at < size], [at for at in searched if at >= size]
    return max(below, default=0), min(above, default=size)


def _is_as_near(own: Found, base: Found, key: Shape, sizes: Shape) -> bool:
    """Whether `own` was measured at least as near to the call as `base`, in each entry of the key and on each axis."""
    if any(value not in (key[name], base.group.tuned_key[name]) for name, value in own.group.tuned_key.items()):
        return False
    if len(sizes) == 1 and (own.row.within or base.row.within):
        # An edge only says which of its two searched neighbours is the faster, so it counts as the upper one.
        [size], [limit], [base_limit] = sizes.values(), own.row.up_to.values(), base.row.up_to.values()
        (low, high), (base_low, base_high) = _gap(own), _gap(base)
        is_finer = base_low <= low and high <= base_high
        return size <= limit and (is_finer or distance(high, size) <= distance(base_limit, size))
    ours, theirs = (found.row.within or found.row.up_to for found in (own, base))
    return all(distance(ours[axis], size) <= distance(theirs[axis], size) for axis, size in sizes.items())


def _parts(signature: Signature, call: Any) -> tuple[Shape, Shape, int]:
    """A call's key, its sizes and its heads. They are plain numbers, so a Symbol gets no guard from a row."""
    key, sizes = ({name: value_of(getattr(call, name)) for name in part} for part in (signature.keys, signature.axes))
    return key, sizes, value_of(call.heads) if signature.tuned and "heads" in signature.names else 0


def rows_serving(catalog: Catalog, signature: Signature, call: Any, gpu: Gpu) -> list[Found]:
    """The rows to try, in order: the user's, if one is as near to the call, and the one that it would get without.

    That is the shipped one, or else one that the user tuned on another card. With neither, the user's rows stand alone.
    An edge is followed by its searched row.
    """
    key, sizes, heads = _parts(signature, call)

    def nearest(rows: Sequence[Found]) -> list[Found]:
        searched = (one for one in rows if not one.row.within)
        best = min(searched, key=lambda one: (one.card != gpu, _distances(one.row, sizes, sizes)), default=None)
        if not best:
            return []
        group = [one.row for one in rows if one.group is best.group and (one is best or one.row.kernel != GONE)]
        return [best._replace(row=round_up(group, sizes, signature.axes))]

    lent = {card: groups for card, groups in catalog.own.items() if card != gpu}
    layers = (catalog.tables, False), (lent, True), (catalog.own, True)
    bases = [base for layer in layers for base in nearest(table_for(*layer, signature, key, gpu, heads))]
    if not (base := next((base for base in bases if base.row.kernel != GONE), None)):
        return bases[:1]
    cards = {gpu} - {base.card} if base.is_own else {gpu, base.card}
    over = (own for card in cards for own in _rows_on(catalog.own, True, signature, key, card))
    nearer = nearest([own for own in over if own.row.kernel != GONE and _is_as_near(own, base, key, sizes)])
    return [one for found in (*nearer, base) for one in (found, *_owner(found))]


def _owner(found: Found) -> list[Found]:
    """An edge's searched row, which serves the calls that its kernel cannot."""
    return [found._replace(row=row) for row in found.group.rows if row.up_to == found.row.within]


def arch_advice(gpu: Gpu, fix: str) -> str:
    """`fix` is for a card that tilefit can compile for."""
    if gpu.arch in ARCHS:
        return fix
    return f"Its sm_{gpu.arch} is not supported. Use a card of {', '.join(f'sm_{arch}' for arch in ARCHS)}."


def select(
    catalog: Catalog, signature: Signature, call: Any, gpu: Gpu, broken_constraint: Callable[[str], str | None]
) -> Choice:
    """`broken_constraint(kernel)` names what keeps a kernel from serving this call, if anything does."""
    key, sizes, heads = _parts(signature, call)
    subject = f"{signature.name} at {describe(key)}"
    # The heads belong to the model, and the other sizes change from call to call.
    lasting = {"heads": heads, **key} if heads else key
    fix = f"Run `tilefit tune {signature.name} --shape {describe(lasting)}` on this card, then `tilefit emit`."
    rows, steps = rows_serving(catalog, signature, call, gpu), list[str]()
    warning: str | None = None
    if not signature.tuned:
        steps.append(f"{signature.name} has nothing to tune")
    elif not rows:
        steps.append(f"{gpu.name} has no row for {describe(key)}")
        warning = f"{subject} is not tuned for {gpu.name}, and runs a fallback. {fix}"
    for found in rows:
        row, group, card, _ = found
        verb = "rounds up to" if all(sizes[axis] <= row.up_to[axis] for axis in sizes) else "is clamped to"
        steps += [f"{describe(key)} borrows the rows of {describe(group.key)}"] if group.key != key else []
        steps.append(f"{describe(sizes)} {verb} the row {describe(row.up_to)} of {card.name}")
        if row.kernel == GONE:
            steps.append("that row's kernel is gone")
            warning = f"{subject} runs a fallback, because the tuned kernel is gone. {fix}"
        elif broken := broken_constraint(row.kernel):
            steps.append(f"that row's kernel needs `{broken}`, which this call breaks")
            warning = f"{subject} runs a fallback, because the tuned kernel needs `{broken}`, which this call breaks."
        else:
            own = _rows_on(catalog.own, True, signature, key, gpu)
            is_tuned = card == gpu or (own and _heads_met(own, heads) == heads)  # the fix has been followed
            borrowed = f"{subject} uses the table of {card.name} on {gpu.name}. {fix}"
            return Choice(row.kernel, found, steps, None if is_tuned else borrowed)
    for fallback in catalog.fallbacks.get(gpu.arch, ()):
        if fallback.holds(call) and not broken_constraint(fallback.kernel):
            steps.append(f"the first fallback that fits serves it{', with a warning' if warning else ''}")
            return Choice(fallback.kernel, None, steps, warning)
    fix = f"Run `tilefit emit --arch sm_{gpu.arch}` to add untuned ones, or `tilefit tune` on this card first."
    raise NotTunedError(f"this package holds no kernel for {subject} on {gpu.name}. {arch_advice(gpu, fix)}")
