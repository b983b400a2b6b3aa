"""qsa_compress reads each key once, so it has nothing to tune."""

from ...runtime.qsa_compress.signature import SIGNATURE
from ..definition import Operation

OPERATION = Operation(signature=SIGNATURE, forms=[{"dtype": "bf16"}, {"dtype": "fp16"}])
