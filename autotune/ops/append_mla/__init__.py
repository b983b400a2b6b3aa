"""append_mla only moves bytes, so it has nothing to tune."""

from ...runtime.append_mla.signature import SIGNATURE
from ...runtime.cache.layout import FORMS
from ..definition import Operation

OPERATION = Operation(signature=SIGNATURE, forms=FORMS)
