"""The shapes of the absorb product after attention."""

from ...runtime.ops.mla_gen_post import OP
from ..absorb_shapes import operation

OPERATION = operation(OP, lambda model: (model.kv_lora_rank, model.v_head_dim))
