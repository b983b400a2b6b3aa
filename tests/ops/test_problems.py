"""What every tuned operation gives the tuner."""

import pytest

from autotune.measure import gate
from autotune.ops import operation
from autotune.ops.problem import problem, timing_inputs
from tests.ops import small
from tests.ops.examples import PUBLIC, SIZES
from tests.plans import call_of
from tests.tensors import require_right

SHAPES = small.SHAPES | {"mla_decode": {"heads": 4, "q_len": 3, "batch": 1, "kv_len": 300, "page_size": 64}}
TUNED = [op for op in PUBLIC if operation(op).signature.tuned]
TIGHT = {"batch": 13, "tokens": 13, "q_len": 1, "kv_len": 5, "k": 16}
# No shape settles these.
OPEN = {"mla_decode": ("pages", "scale_on_device"), "sparse_mla": ("page_size", "page_stride", "cache_slots")}


@pytest.mark.parametrize("op", TUNED)
def test_the_timed_call_is_the_one_that_the_search_assumes(op):
    for shape in (SHAPES.get(op, SIZES[op]) | form for form in operation(op).forms):
        timed = call_of(op, **timing_inputs(problem(op), shape, "cpu", 0), **problem(op).outputs(shape, "cpu"))
        dense = operation(op).signature.dense_call(**shape)

        assert timed == dense._replace(**{name: getattr(timed, name) for name in OPEN.get(op, ())})


@pytest.mark.parametrize("op", TUNED)
def test_the_gate_keeps_the_promises_of_a_call_under_tight_bounds(kernels, op):
    """On the CPU a length or an index that is out of range raises. The batch is large enough for each kind of row."""
    shape = SHAPES.get(op, SIZES[op]) | operation(op).forms[0]
    shape |= {name: size for name, size in TIGHT.items() if name in shape}
    inputs, expected = gate.pose(problem(op), shape, "cpu")
    outputs = problem(op).outputs(shape, "cpu")

    getattr(kernels, op)(**inputs, **outputs)

    require_right(outputs, expected)
