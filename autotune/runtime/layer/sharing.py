"""Which layers of a sparse model have no indexer, and take the last selection."""

from collections.abc import Mapping
from typing import NamedTuple

from .settings import Settings

KEYS = ("indexer_types", "index_topk_pattern", "index_topk_freq", "index_skip_topk_offset")
IS_SHARED: Mapping[str, bool] = {"full": False, "F": False, "shared": True, "S": True}


class Sharing(NamedTuple):
    """By a list, or else by a period. A draft layer, which comes after the last one, has its own indexer."""

    listed: tuple[bool, ...] = ()
    period: int = 1
    offset: int = 2  # the layers that come before the first shared one
    layers: int | None = None

    @property
    def is_used(self) -> bool:
        return any(self.listed) or self.period > 1

    def is_shared(self, layer: int) -> bool:
        if self.layers is not None and layer >= self.layers:
            return False
        return self.listed[layer] if self.listed else max(layer + 1 - self.offset, 0) % self.period > 0


def read_sharing(config: Settings) -> Sharing:
    """The first of KEYS that is there decides, as in transformers."""
    layers = config.size("num_hidden_layers") if "num_hidden_layers" in config else None
    if key := next((key for key in KEYS[:2] if key in config), None):
        roles = config.values[key] if isinstance(config.values[key], str) else config.names(key)
        if len(roles) < (layers or 1):
            raise config.error(key, "Give a role for each of the num_hidden_layers.")
        if not IS_SHARED.keys() >= set(roles):
            raise config.unsupported(key, "A layer is 'full' or 'shared', or in a pattern F or S.")
        return Sharing(tuple(IS_SHARED[role] for role in roles), layers=layers or len(roles))
    period, offset = config.size("index_topk_freq", 1, least=0), config.size("index_skip_topk_offset", 2, least=0)
    return Sharing((), max(period, 1), offset, layers)
