"""Joining two parts of an attention has nothing to tune."""

from ...runtime.merge_states.signature import SIGNATURE
from ..definition import Operation, Use

OPERATION = Operation(signature=SIGNATURE, forms=({"dtype": "bf16"}, {"dtype": "fp16"}), use=Use.PREFILL)
