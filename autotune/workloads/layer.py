"""A call of the whole MLA layer, which `bench` times and `tune` takes apart."""

from dataclasses import replace
from typing import NamedTuple

from ..runtime.signature import Shape, describe
from .models import Deployment

LAYER = "layer"  # stands where an operation's name would
NAMES = ("model", "heads", "batch", "q_len", "kv_len", "page_size", "weights", "dtype", "kv_dtype")
# For a model with no --shape: some prefills, and some decode steps.
USUAL_SIZES: tuple[Shape, ...] = (
    *({"q_len": q_len} for q_len in (1024, 4096)),
    *({"batch": batch, "kv_len": kv_len} for batch, kv_len in ((1, 1024), (1, 8192), (32, 4096), (128, 4096))),
)


class LayerCall(NamedTuple):
    """Each of `batch` sequences adds `q_len` tokens, and then has `kv_len`."""

    model: str  # as the user named it
    deployment: Deployment
    batch: int
    q_len: int
    kv_len: int

    @property
    def shape(self) -> Shape:
        own = self.deployment
        sizes = {"heads": own.heads, "batch": self.batch, "q_len": self.q_len, "kv_len": self.kv_len}
        forms = {"weights": "fp8" if own.fp8_weights else own.dtype, "dtype": own.dtype, "kv_dtype": own.kv_dtype}
        return {"model": self.model, **sizes, "page_size": own.page_size, **forms}

    @property
    def is_sparse(self) -> bool:
        return bool(self.deployment.model.index_topk)

    @property
    def weights_key(self) -> str:
        """Equal for calls that can share their weights."""
        return describe({name: self.shape[name] for name in ("model", "heads", "weights", "dtype")})


def with_heads(deployment: Deployment, heads: int) -> Deployment:
    """One GPU's share, as a model of its own. `heads` need not divide the real model's."""
    return replace(deployment, model=replace(deployment.model, num_attention_heads=heads), tp=1)
