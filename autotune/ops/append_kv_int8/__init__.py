"""append_kv_int8 only rounds and moves numbers, so it has nothing to tune."""

from ...runtime.append_kv_int8.signature import SIGNATURE
from ..definition import Operation

OPERATION = Operation(signature=SIGNATURE, forms=[{"dtype": "bf16"}, {"dtype": "fp16"}])
