"""The absorb products' problem, under the names of mla_gen_post."""

from functools import partial

from ...runtime.ops.mla_gen_post import OP
from .. import absorb_problem as shared

inputs = partial(shared.inputs, OP)
expected = partial(shared.expected, OP)
streamed = partial(shared.streamed, OP)
baseline = partial(shared.baseline, OP)
eager_baseline = partial(shared.eager_baseline, OP)
outputs, as_served = shared.outputs, shared.as_served
