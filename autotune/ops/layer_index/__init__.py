"""layer_index reads each token once, so it has nothing to tune."""

from ...runtime.layer_index.signature import SIGNATURE
from ..definition import Operation, Use

OPERATION = Operation(signature=SIGNATURE, forms=[{"dtype": "bf16"}, {"dtype": "fp16"}], use=Use.SPARSE)
