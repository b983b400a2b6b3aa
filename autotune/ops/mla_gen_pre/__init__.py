"""The shapes of the absorb product before attention."""

from ...runtime.absorb.signature import PRE
from ..absorb_shapes import operation

OPERATION = operation(PRE, lambda model: (model.qk_nope_head_dim, model.kv_lora_rank))
