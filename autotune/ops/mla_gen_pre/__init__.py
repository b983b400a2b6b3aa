"""The shapes of the absorb product before attention."""

from ...runtime.ops.mla_gen_pre import OP
from ..absorb_shapes import operation

OPERATION = operation(OP, lambda model: (model.qk_nope_head_dim, model.kv_lora_rank))
