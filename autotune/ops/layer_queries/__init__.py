"""layer_queries has no table of its own: the rows of layer_step choose among its kernels."""

from ...runtime.cache.layout import FORMS
from ...runtime.layer_queries.signature import SIGNATURE
from ..definition import Operation

OPERATION = Operation(
    signature=SIGNATURE, forms=[{"weights": weights, **form} for form in FORMS for weights in (form["dtype"], "fp8")]
)
