"""A case on the Triton kernels in the interpreter, which needs a process that has not imported Triton yet."""

from unittest import mock

from tests import interpreter
from tests.ops.sparse_gqa.cases import Trial


def run_attention(case, form, folder):
    """On a card of two SMs, a call with few rows is split, and each of its splits still has several steps."""
    with mock.patch.object(interpreter.Interpreter, "gpu", interpreter.A100._replace(sms=2)):
        case(Trial(interpreter.Interpreted(folder).sparse_gqa, "cpu", form))
