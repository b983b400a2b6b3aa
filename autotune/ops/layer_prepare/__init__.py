"""layer_prepare reads each token once, so it has nothing to tune."""

from ...runtime.cache.layout import FORMS
from ...runtime.layer_prepare.signature import SIGNATURE
from ..definition import Operation

OPERATION = Operation(signature=SIGNATURE, forms=FORMS)
