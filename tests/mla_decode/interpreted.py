"""A Triton kernel of mla_decode on the CPU. It needs a process that has not imported Triton yet."""

import torch

from autotune.measure import gate
from autotune.ops.mla_decode import problem
from autotune.ops.mla_decode.inputs import inputs_with
from autotune.runtime.mla_decode import checks
from autotune.runtime.mla_decode.function import outputs_for
from tests.kernels.interpreter import Interpreter
from tests.mla_decode.sample import SPACE


def interpreted(candidate, form, folder):
    interpreter = Interpreter(SPACE, candidate, form, folder)

    def attend(
        q, kv_cache, block_table, seq_lens, softmax_scale, causal=True, kv_scale=None, max_seq_len=None,
        out=None, lse=None,
    ):  # fmt: skip
        q, rope = (q, q) if isinstance(q, torch.Tensor) else q
        scale, factor = (kv_scale, 1.0) if isinstance(kv_scale, torch.Tensor) else (None, kv_scale or 1.0)
        out, lse = outputs_for(q, out, lse)
        bound = checks.length_bound(kv_cache, block_table, max_seq_len)
        call = checks.describe_call(q, rope, kv_cache, block_table, scale, out, lse, causal, bound)
        call = call._replace(causal=int(causal), scale_on_device=int(call.scale_on_device))  # as a launch packs them
        interpreter.run(call, q, rope, kv_cache, block_table, seq_lens, scale, out, lse, softmax_scale, factor)
        return out, lse

    return attend


def error_in_the_gate(candidate, shape, lengths, folder, **options):
    inputs = {**inputs_with(shape, "cpu", lengths), **options}
    function = interpreted(candidate, SPACE.op.form(shape), folder)
    question = gate.Question(inputs, problem.expected(inputs))
    return gate.verify(problem, function, shape, "cpu", gaps=True, question=question)
