"""quantize_fp8 only rounds and moves numbers, so it has nothing to tune."""

from ...runtime.quantize_fp8.signature import SIGNATURE
from ..definition import Operation

OPERATION = Operation(signature=SIGNATURE, forms=[{"dtype": "bf16"}, {"dtype": "fp16"}])
