"""Chooses how one call attends, from nothing but sizes and the caller's bounds."""

from typing import NamedTuple

from ..arguments import checked_size
from ..cache.layout import LATENT, ROPE, WIDTH
from ..layer_prepare.signature import Schedule
from ..signature import MAX_POSITIONS
from .rows import SwitchRow

CHUNK_BYTES = 512 << 20  # of expanded keys and values, and of a sparse layer's logits or absorbed heads
# A Shape and then Options, as arguments of an operator.
NUMBERS = (
    "SymInt heads, SymInt nope, SymInt value, bool interleaved, bool ue8m0, "
    "float eps, float softmax_scale, float rope_factor, "
    "SymInt max_seqlen_q, SymInt? max_seq_len, SymInt? max_total_len, str? form, SymInt? chunk_size, "
    "bool batch_invariant"
)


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


class Options(NamedTuple):
    max_seqlen_q: int
    max_seq_len: int | None
    max_total_len: int | None
    form: str | None
    chunk_size: int | None
    batch_invariant: bool = False

    def checked(self) -> "Options":
        if self.form not in ("absorbed", "expanded", None):
            raise ValueError(f"form must be 'absorbed', 'expanded', or None for the cheaper, not {self.form!r}")
        longest, total, chunk = (
            None if (value := getattr(self, name)) is None else checked_size(name, value)
            for name in ("max_seq_len", "max_total_len", "chunk_size")
        )
        if chunk == 0:
            raise ValueError("chunk_size must be at least 1, but it is 0. Leave it out for the default.")
        if self.batch_invariant and self.form == "expanded":
            raise ValueError("form is 'expanded', but only the absorbed form is batch-invariant. Leave form out.")
        form = "absorbed" if self.batch_invariant else self.form
        return Options(
            checked_size("max_seqlen_q", self.max_seqlen_q), longest, total, form, chunk, self.batch_invariant
        )


def schedule_for(
    shape: Shape, options: Options, tokens: int, batch: int, kv_len: int, switch: SwitchRow | None = None
) -> Schedule:
    """Rows may be padding, so no size proves that a batch is even, or that it has no context. The device finds out."""
    q_len = min(options.max_seqlen_q, tokens)
    total = min(batch * kv_len, options.max_total_len or batch * kv_len)
    form = options.form or ("absorbed" if _should_absorb(shape, tokens, batch, q_len, total, switch) else "expanded")
    if form == "absorbed":
        return Schedule(kv_len, q_len)
    chunk = options.chunk_size or max(CHUNK_BYTES // (2 * shape.heads * (shape.nope + shape.value)), 1)
    chunk = min(chunk, total, MAX_POSITIONS)
    is_whole = total <= max(chunk, tokens)  # the new tokens alone would take as much memory
    return Schedule(kv_len, q_len, total, chunk, 1 if is_whole else 1 + -(-total // chunk))


def _should_absorb(shape: Shape, tokens: int, batch: int, q_len: int, total: int, switch: SwitchRow | None) -> bool:
    """The absorbed form pads each sequence to q_len rows, which takes memory too.

    It may take as many more multiply-adds as it did where it was last measured to be the faster, or else none.
    """
    if q_len == 1:
        return True
    if (batch * q_len - tokens) * shape.heads * 2 * (WIDTH + LATENT) > CHUNK_BYTES:
        return False
    allowed = _work_ratio(shape, switch.q_len, 1, switch.q_len, switch.kv_len) if switch else 1
    return _work_ratio(shape, tokens, batch, q_len, total) <= allowed


def _work_ratio(shape: Shape, tokens: int, batch: int, q_len: int, total: int) -> float:
    """The multiply-adds of the absorbed form, over those of the expanded one."""
    rows, projection = batch * q_len, LATENT * (shape.nope + shape.value)
    absorbed = rows * projection + q_len * total * (WIDTH + LATENT)
    return absorbed / (total * projection + min(rows, tokens) * total // batch * (shape.nope + ROPE + shape.value))
