"""The shapes of the absorb product after attention."""

from ...runtime.absorb.signature import POST
from ..absorb_shapes import operation

OPERATION = operation(POST, lambda model: (model.kv_lora_rank, model.v_head_dim))
