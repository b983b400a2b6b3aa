"""The rows of layer_step, as a package holds them. Nothing here needs torch."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..selection import Gpu, cards_like
from ..signature import Shape


class DecodeRow(NamedTuple):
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

    def decode_row(self, batch: int, kv_len: int) -> DecodeRow | None:
        """Nothing is clamped: a kernel that was chosen for short sequences can be slower than no row."""
        least = next((row.batch for row in self.decode if row.batch >= batch), None)
        return next((row for row in self.decode if row.batch == least and row.kv_len >= kv_len), None)

    def switch_row(self, kv_len: int) -> SwitchRow | None:
        return next((row for row in self.switches if row.kv_len >= kv_len), (None, *self.switches)[-1])


LayerCatalog = Mapping[Gpu, Sequence[LayerRows]]


def rows_on(catalog: LayerCatalog, key: Shape, gpu: Gpu) -> LayerRows:
    """The card's own, or else those of another with the same chip, or none."""
    cards = cards_like(catalog, gpu)
    return next((rows for card in cards for rows in catalog[card] if rows.key == key), LayerRows(key))
