"""The absorb products' problem, under the names of mla_gen_post."""

from functools import partial

from ...runtime.absorb.signature import POST
from .. import absorb_problem as shared

inputs = partial(shared.inputs, POST)
expected = partial(shared.expected, POST)
streamed = partial(shared.streamed, POST)
baseline = partial(shared.baseline, POST)
eager_baseline = partial(shared.eager_baseline, POST)
outputs, as_served = shared.outputs, shared.as_served
