"""layer_attend has no table of its own: the rows of layer_step choose among its kernels."""

from ...runtime.cache.layout import FORMS
from ...runtime.layer_attend.signature import SIGNATURE
from ..definition import Operation

OPERATION = Operation(signature=SIGNATURE, forms=FORMS)
