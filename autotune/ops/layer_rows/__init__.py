"""layer_rows only turns and moves numbers, so it has nothing to tune."""

from ...runtime.layer_rows.signature import SIGNATURE
from ..definition import Operation

OPERATION = Operation(signature=SIGNATURE, forms=[{"dtype": "bf16"}, {"dtype": "fp16"}])
