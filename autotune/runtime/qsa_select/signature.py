"""How calls of qsa_select's own kernel, which turns blocks into tokens, are told apart."""

from typing import NamedTuple

from ..qsa.sizes import BUDGET, RATIO
from ..signature import Signature


class Call(NamedTuple):
    tokens: int  # of one chunk
    budget: int
    ratio: int
    out_stride: int  # in elements. `blocks` is contiguous.


def dense_call(*, tokens: int, kv_len: int, budget: int = BUDGET, ratio: int = RATIO, **_: int) -> Call:
    """The other sizes matter only to the operations that it calls."""
    return Call(tokens, budget, ratio, budget + ratio - 1)


SIGNATURE = Signature(
    name="qsa_select",
    keys=("budget", "ratio"),
    axes=("tokens",),
    sizes=("tokens", "kv_len", "batch", "heads", "head_dim"),
    compiled=(),
    tensors=dict.fromkeys(("blocks", "lengths", "out"), "int32"),
    variables=Call._fields,
    dense_call=dense_call,
    tuned=False,
    calls=("qsa_scores", "topk_indices"),
)
