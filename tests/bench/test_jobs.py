"""Which shapes a bare `tilefit bench` times."""

from dataclasses import replace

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
    other = tables["h200"].gpu.as_gpu()

    for own in (tables["h200"].rows, []):
        listing = Listing(load_space(op), {**tables, "h200": replace(tables["h200"], rows=own)})
        timed = tabled_shapes(listing, other, [], {})

        serving = own or tables["h100-sxm"].rows
        assert {op.order(shape) for shape in timed} >= {op.order(row.shape) for row in serving}
