"""How calls of layer_prepare are told apart."""

from typing import NamedTuple

from ..cache.layout import PAGE_SIZE, form_facts
from ..layer.promises import PROMISES
from ..signature import Signature


class Schedule(NamedTuple):
    """How the host has decided to attend. The absorbed form has no passes."""

    kv_len: int  # the bound on a length. It is at least 1, and the table addresses as many positions.
    q_len: int  # the bound on a sequence's new tokens
    total: int = 0  # the bound on the sum of the lengths
    chunk: int = 0  # rows of context in each pass but the first
    passes: int = 0  # a single one takes whole sequences. The first of several takes the new tokens.

    def rows(self, number: int, tokens: int) -> int:
        """The most keys of that pass."""
        if number:
            return min(self.chunk, self.total - (number - 1) * self.chunk)
        return self.total if self.passes == 1 else tokens


class Call(NamedTuple):
    tokens: int
    batch: int
    page_size: int
    dtype: str
    kv_dtype: str
    kv_bytes: int
    pages: int = 0
    q_rank: int = 0  # the channels of q_a, with which a row of qkv starts. It ends in the 576 of the key.
    heads_width: int = 0
    interleaved: bool = True
    scale_on_device: bool = False  # kv_scale is a tensor; otherwise it is null, and kv_factor holds the scale
    aligned: bool = True  # the norms' weights and each row of qkv and heads start and end on 16 bytes
    qkv_stride: int = 0  # strides are in elements
    page_stride: int = 0
    slot_stride: int = 0
    table_stride: int = 0
    holds_scales: bool = False  # the cache is 656 bytes wide
    kv_len: int = 0  # the rest is the Schedule
    q_len: int = 0
    total: int = 0
    chunk: int = 0
    passes: int = 0


def dense_call(
    *, tokens: int, batch: int = 1, page_size: int = PAGE_SIZE, dtype: str = "bf16", kv_dtype: str | None = None
) -> Call:
    """No plan's choices depend on the other fields."""
    kv_dtype = kv_dtype or dtype
    return Call(tokens, batch, page_size, dtype, kv_dtype, form_facts({"kv_dtype": kv_dtype})["kv_bytes"])


SIGNATURE = Signature(
    name="layer_prepare",
    keys=("page_size", "dtype", "kv_dtype"),
    axes=("batch", "tokens"),
    compiled=("dtype", "kv_dtype"),
    tensors={
        "qkv": "dtype",
        **dict.fromkeys(("q_norm", "kv_norm"), "fp32"),
        "frequencies": "int32",
        "kv_cache": "kv_dtype",
        **dict.fromkeys(("block_table", "cu_seqlens", "seq_lens"), "int32"),
        **dict.fromkeys(("kv_scale", "turns"), "fp32"),
        "spans": "int32",
        "heads": "dtype",
        **dict.fromkeys(("sources", "lengths", "places"), "int32"),
    },
    variables=Call._fields,
    dense_call=dense_call,
    scalars=("eps", "rope_factor", "kv_factor"),
    optional=("q_norm", "kv_scale", "spans", "heads", "sources", "lengths", "places"),
    tuned=False,
    form_facts=form_facts,
    promises=PROMISES,
)
