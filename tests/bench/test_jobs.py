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
    h200, lent = tables["h200"], tables["h100-sxm"].rows

    def timed_with(own):
        listing = Listing(load_space(op), {**tables, "h200": replace(h200, rows=own)})
        return {op.order(shape) for shape in tabled_shapes(listing, h200.gpu.as_gpu(), [], {})}

    qwens = [row for row in h200.rows if row.shape.get("k") == 512]  # so that the other keys are borrowed
    assert timed_with(h200.rows) >= {op.order(row.shape) for row in h200.rows}
    assert timed_with([]) >= {op.order(row.shape) for row in lent}
    others = [row for row in lent if row.shape.get("k") != 512]
    assert timed_with(qwens) >= {op.order(row.shape) for row in (*qwens, *others)}
