"""A Triton kernel of mla_decode on the CPU. It needs a process that has not imported Triton yet."""

from autotune.measure import gate
from autotune.ops.mla_decode import problem
from autotune.ops.mla_decode.inputs import inputs_with
from tests.interpreter import Interpreted


def error_in_the_gate(candidate, shape, lengths, folder, **options):
    inputs = {**inputs_with(shape, "cpu", lengths), **options}
    function = Interpreted(folder, candidate).mla_decode
    question = gate.Question(inputs, problem.expected(inputs))
    return gate.verify(problem, function, shape, "cpu", gaps=True, question=question)
