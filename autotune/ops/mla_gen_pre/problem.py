"""The absorb products' problem, under the names of mla_gen_pre."""

from functools import partial

from ...runtime.absorb.signature import PRE
from .. import absorb_problem as shared

inputs = partial(shared.inputs, PRE)
expected = partial(shared.expected, PRE)
streamed = partial(shared.streamed, PRE)
baseline = partial(shared.baseline, PRE)
eager_baseline = partial(shared.eager_baseline, PRE)
outputs, as_served = shared.outputs, shared.as_served
