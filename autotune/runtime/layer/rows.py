"""The rows of layer_step, as a package holds them. Nothing here needs torch."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..selection import Gpu, cards_like, distance
from ..signature import Shape


class DecodeRow(NamedTuple):
    q_len: int  # the only one that it serves
    batch: int  # the most that it serves, like kv_len
    kv_len: int
    kernels: Mapping[str, str]  # by step. One that is left out runs as it would outside the layer.


class SwitchRow(NamedTuple):
    """Over kv_len keys, the absorbed form was the faster up to q_len new tokens."""

    kv_len: int
    q_len: int


class LayerRows(NamedTuple):
    """One model's, in ascending order."""

    key: Shape
    decode: Sequence[DecodeRow] = ()
    switches: Sequence[SwitchRow] = ()
    is_own: bool = False  # a user's row serves only where it is as near to the call as the one beneath
    beneath: "LayerRows | None" = None  # what would serve without these

    def decode_row(self, q_len: int, batch: int, kv_len: int) -> DecodeRow | None:
        """Nothing is clamped: a kernel that was chosen for short sequences can be slower than no row."""
        rows = [row for row in self.decode if row.q_len == q_len and row.batch >= batch]
        found = next((row for row in rows if row.batch == rows[0].batch and row.kv_len >= kv_len), None)
        if (found and not self.is_own) or not (base := self.beneath and self.beneath.decode_row(q_len, batch, kv_len)):
            return found
        return next((row for row in rows if row.batch <= base.batch and kv_len <= row.kv_len <= base.kv_len), base)

    def switch_row(self, kv_len: int) -> SwitchRow | None:
        base = self.beneath.switch_row(kv_len) if self.beneath and (self.is_own or not self.switches) else None
        return min(filter(None, (*self.switches, base)), key=lambda row: distance(row.kv_len, kv_len), default=None)


LayerCatalog = Mapping[Gpu, Sequence[LayerRows]]  # a card's own rows come before its shipped ones


def rows_on(catalog: LayerCatalog, key: Shape, gpu: Gpu) -> LayerRows:
    """The card's, over those of any others with the same chip."""
    top = None
    for rows in reversed([rows for card in cards_like(catalog, gpu) for rows in catalog[card] if rows.key == key]):
        top = rows._replace(beneath=top)
    return top or LayerRows(key)
