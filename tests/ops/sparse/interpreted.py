"""A case on a Triton kernel in the interpreter, which needs a process that has not imported Triton yet."""

from tests.interpreter import Interpreted


def run_case(op, case, candidate, form, folder):
    """In fp16, as the interpreter's bf16 product is wrong."""
    form = {name: "fp16" if dtype == "bf16" else dtype for name, dtype in form.items()}
    case(getattr(Interpreted(folder, candidate), op), "cpu", form)
