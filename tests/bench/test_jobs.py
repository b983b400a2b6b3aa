"""Which shapes a bare `tilefit bench` times."""

import pytest

from autotune.bench.jobs import tabled_shapes
from autotune.ops import operation
from autotune.paths import SHIPPED_RESULTS
from autotune.spaces.space import load_space
from autotune.tables.catalog import Listing
from autotune.tables.store import Results


@pytest.mark.parametrize("name", ["topk_indices", "indexer_logits"])
def test_an_operation_with_no_dtype_is_timed_at_each_row_that_serves_a_card(name):
    op = operation(name)
    tables = Results(SHIPPED_RESULTS).tables(op)
    listing, gpu = Listing(load_space(op), tables), list(tables.values())[-1].gpu.as_gpu()

    timed = tabled_shapes(listing, gpu, [], {})

    assert {op.order(shape) for shape in timed} >= {op.order(row.shape) for t in tables.values() for row in t.rows}
