"""gather_mla only moves bytes, so it has nothing to tune."""

from ...runtime.cache.layout import FORMS
from ...runtime.gather_mla.signature import SIGNATURE
from ..definition import Operation

OPERATION = Operation(signature=SIGNATURE, forms=FORMS)
