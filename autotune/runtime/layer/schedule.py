"""Chooses how one call attends, from nothing but sizes and the caller's bounds."""

import functools
from typing import NamedTuple

from ..formats import MLA
from ..ops.decode_groups import absorbed_bytes, span_for
from ..scalars import require_size
from ..signature import MAX_POSITIONS
from ..symbols import Number, cdiv, either, least, most
from .rows import SwitchRow

CHUNK_BYTES = 512 << 20  # of expanded keys and values, and of a sparse layer's logits or absorbed heads
PADDING_BYTES = 128 << 20  # of the absorbed form's rows that hold no token
FEW_TOKENS = 8  # decodes with up to this many new tokens, as speculation gives, are padded to one size
CHEAP_KEYS = 4  # for each new token. Expanding that many costs about as much as the launches of a form with no work.
# The keys that a call with no bound can expand. Unused passes take time too, so their number follows the new tokens.
ROOM_PER_TOKEN, MOST_ROOM = 128, 1 << 18
# A sparse layer expands short prefills from this many new tokens on, and up to this many keys for each.
FEWEST_UNLISTED, KEYS_PER_UNLISTED = 128, 16


class Schedule(NamedTuple):
    """How the host has decided to attend. The absorbed form has no passes.

    In a mixed call the device chooses. The passes take the sequences with more than `decode_len` new tokens, in order
    and while their lengths add up to at most `total`. All others are absorbed.
    """

    kv_len: Number  # the bound on a length. It is at least 1, and the table addresses as many positions.
    q_len: Number  # the bound on a sequence's new tokens
    total: Number = 0  # the bound on the sum of the lengths
    chunk: Number = 0  # rows of context in each pass but the first
    passes: int = 0  # a single one takes whole sequences. The first of several takes the new tokens.
    is_mixed: bool = False
    decode_len: Number = 0
    span: Number = 0  # rows in a group of absorbed tokens. With 0, each sequence is one group of decode_len rows.
    is_loose: bool = False  # `total` is no promise, and may be far more than the passes get
    prefill_len: Number = MAX_POSITIONS  # in a mixed call, the bound on a length with over decode_len new tokens

    def rows(self, number: int, tokens: Number) -> Number:
        """The most keys of that pass."""
        if number:
            return least(self.chunk, self.total - (number - 1) * self.chunk)
        return self.total if self.passes == 1 else tokens


class Shape(NamedTuple):
    """The numbers that one rank's layer needs besides its tensors."""

    heads: int
    nope: int
    value: int
    interleaved: bool
    ue8m0: bool
    eps: float
    softmax_scale: float
    rope_factor: float

    @property
    def chunk_size(self) -> int:
        """The cached rows that are expanded at once by default."""
        return max(CHUNK_BYTES // (2 * self.heads * (self.nope + self.value)), 1)


class Options(NamedTuple):
    max_seqlen_q: Number
    max_seq_len: Number | None = None
    max_total_len: Number | None = None
    chunk_size: Number | None = None
    decode_seqlen_q: Number | None = None
    max_prefill_total: Number | None = None
    max_prefill_len: Number | None = None
    form: str | None = None
    batch_invariant: bool = False

    def checked(self) -> "Options":
        if self.form not in ("absorbed", "expanded", None):
            raise ValueError(f"form must be 'absorbed', 'expanded', or None for the cheaper, not {self.form!r}")
        for name, size in zip(SIZES, self, strict=False):
            require_size(name, 0 if size is None else size)
        if self.chunk_size == 0:
            raise ValueError("chunk_size must be at least 1, but it is 0. Leave it out for the default.")
        if self.batch_invariant and self.form == "expanded":
            raise ValueError("form is 'expanded', but only the absorbed form is batch-invariant. Leave form out.")
        return self._replace(form="absorbed") if self.batch_invariant else self


SIZES = Options._fields[:-2]


def schedule_for(
    shape: Shape, options: Options, tokens: int, batch: int, kv_len: int, switch: SwitchRow | None = None
) -> Schedule:
    """Rows may be padding, so no size proves that a batch is even, or that it has no context. The device finds out."""
    q_len, decode_len = least(options.max_seqlen_q, tokens), options.decode_seqlen_q
    prefills = options.max_prefill_total
    total = _tightest(batch * kv_len, options.max_total_len)
    absorbed, span = Schedule(kv_len, q_len), span_for(shape.heads)

    def expanded(total: Number) -> Schedule:
        chunk = least(least(options.chunk_size or shape.chunk_size, MAX_POSITIONS), total)
        is_whole = total <= most(chunk, tokens)  # the new tokens alone would take as much memory
        return Schedule(kv_len, q_len, total, chunk, 1 if is_whole else 1 + int(cdiv(total, chunk)))

    if options.form:
        return absorbed if options.form == "absorbed" else expanded(total)
    if prefills is not None and decode_len is None:
        decode_len = 1
    if decode_len and (q_len <= decode_len) | (prefills == 0):
        return Schedule(kv_len, least(q_len, decode_len))
    if prefills is not None:
        prefills = most(prefills, 1)
        total = total if decode_len else least(total, prefills)
    few, limit = max(span, FEW_TOKENS), _most_in_groups(shape, switch)
    fewest = most(tokens - (batch - 1) * q_len, 1)  # new tokens of a sequence, unless some rows are padding
    pads_little = (q_len <= (span if decode_len else few)) | (q_len <= 2 * fewest)
    if pads_little and _should_absorb(shape, tokens, batch, q_len, total, switch):
        return absorbed
    decode_len = limit if decode_len is None else decode_len
    in_groups = absorbed._replace(is_mixed=True, decode_len=q_len, span=span)

    if prefills is not None:
        # Short chunks over long contexts are absorbed. Those that pad little have been weighed above.
        if total <= prefills:
            are_short = not pads_little and (q_len <= limit) & (total > CHEAP_KEYS * tokens)
            return in_groups if are_short else expanded(total)
        if (q_len <= limit) & (prefills > 2 * tokens):
            return in_groups
        return expanded(prefills)._replace(is_mixed=True, decode_len=decode_len, span=span if decode_len > few else 0)

    is_bounded = options.max_seq_len is not None or options.max_total_len is not None
    if total <= CHEAP_KEYS * tokens or (is_bounded and fewest >= least(decode_len + 1, q_len)):
        return expanded(total)
    if q_len <= decode_len:
        return in_groups
    room = least(total, tokens // (decode_len + 1) * kv_len)
    if not is_bounded:
        room = least(room, most(least(ROOM_PER_TOKEN * tokens, MOST_ROOM), tokens))
    else:  # one chunk, with a token for each other sequence, needs no padding
        span = either(tokens - q_len == batch - 1, 1, span)
    return expanded(room)._replace(is_mixed=True, decode_len=decode_len, span=span, is_loose=True)


def sparse_schedule(shape: Shape, options: Options, tokens: int, batch: int, kv_len: int, topk: int) -> Schedule:
    """A sequence of at most `topk` tokens picks all its keys. So it needs no list, and its prefill can be expanded."""
    listed = Schedule(kv_len, q_len := least(options.max_seqlen_q, tokens))
    if options.form or q_len < FEWEST_UNLISTED:
        return listed
    is_split = options.max_prefill_total is not None or options.max_prefill_len is not None
    decode_len = int(is_split) if options.decode_seqlen_q is None else options.decode_seqlen_q
    stated = _tightest(MAX_POSITIONS, options.max_prefill_len)
    total = _tightest(batch * least(kv_len, stated), options.max_prefill_total)
    room = least(options.chunk_size or shape.chunk_size, KEYS_PER_UNLISTED * most(tokens - batch * decode_len, q_len))
    if (_tightest(kv_len, stated, total) > topk) | (decode_len > FEW_TOKENS) | (total > room) | (total == 0):
        return listed
    return Schedule(kv_len, q_len, total, total, passes=1, is_mixed=True, decode_len=decode_len, prefill_len=stated)


def _tightest(*bounds: Number | None) -> Number:
    return functools.reduce(least, (bound for bound in bounds if bound is not None))


def _most_in_groups(shape: Shape, switch: SwitchRow | None) -> int:
    """The new tokens at which both forms take as many multiply-adds, over a long context.

    A switch can only lower that: each group reads the keys for itself, and so they are slower than what it measured.
    """
    even = MLA.latent * (shape.nope + shape.value) // (2 * MLA.latent - shape.nope - shape.value)
    return min(even, switch.q_len) if switch else even


def _should_absorb(shape: Shape, tokens: int, batch: int, q_len: int, total: int, switch: SwitchRow | None) -> bool:
    """The absorbed form pads each sequence to q_len rows, which takes memory too.

    It may take as many more multiply-adds as it did where it was last measured to be the faster, or else none.
    """
    if q_len == 1:
        return True
    if (batch * q_len - tokens) * absorbed_bytes(shape.heads) > PADDING_BYTES:
        return False
    allowed = _work_ratio(shape, switch.q_len, 1, switch.q_len, switch.kv_len) if switch else 1
    return bool(_work_ratio(shape, tokens, batch, q_len, total) <= allowed)


def _work_ratio(shape: Shape, tokens: Number, batch: Number, q_len: Number, total: Number) -> Number:
    """The multiply-adds of the absorbed form, over those of the expanded one."""
    rows, projection = batch * q_len, MLA.latent * (shape.nope + shape.value)
    absorbed = rows * projection + q_len * total * (MLA.width + MLA.latent)
    return absorbed / (
        total * projection + least(rows, tokens) * total // batch * (shape.nope + MLA.rope + shape.value)
    )
