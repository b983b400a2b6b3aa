"""The shipped tables hold every row that `tune` plans for a preset."""

import pytest

from autotune.ops import operation
from autotune.paths import SHIPPED_RESULTS
from autotune.tables.store import Results
from autotune.workloads.models import presets

WHOLE_ON_ONE_GPU = ("glm-4.7-flash", "deepseek-v2-lite", "qwen4-exp")


@pytest.mark.parametrize("model", sorted(presets()))
def test_the_h100_has_a_row_for_each_shape_of_a_preset(cli, model):
    tp = 1 if model in WHOLE_ON_ONE_GPU else 8
    planned = cli("tune", f"--model={model}", f"--tp={tp}", "--dry-run", "--json").json()

    assert planned
    for op in map(operation, {job["op"] for job in planned}):
        rows = Results(SHIPPED_RESULTS).tables(op)["h100-sxm"].rows
        wanted = {op.order(job["shape"]) for job in planned if job["op"] == op.name}
        assert wanted <= {op.order(row.shape) for row in rows}
        assert not op.edge_step or all(row.edges_measured for row in rows if not row.edge)
