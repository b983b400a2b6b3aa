"""qsa_select's own kernel only writes indices. What there is to tune lies in the operations that it calls."""

from ...runtime.qsa_select.signature import SIGNATURE
from ..definition import Operation

OPERATION = Operation(signature=SIGNATURE)
