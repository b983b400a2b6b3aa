"""The fallbacks and this card's shipped winners under compute-sanitizer."""

import pytest

from autotune.paths import SHIPPED_RESULTS
from autotune.runtime.launcher import describe_gpu
from autotune.tables.store import Results
from tests.ops.mla_decode.sample import OP, SPACE, shape
from tests.ops.mla_decode.winners import LENGTHS
from tests.sanitizer import MARKS, require_clean

pytestmark = MARKS


def small_shapes(tuned):
    """With the tuned page size and with 1, which a kernel may load in another way."""
    small = {"q_len": min(tuned["q_len"], 4), "batch": min(tuned["batch"], len(LENGTHS)), "kv_len": 512}
    return [{**tuned, **small, "page_size": size} for size in (tuned["page_size"], 1)]


@pytest.fixture(scope="module")
def jobs(builder):
    gpu = describe_gpu(0)
    rows = Results(SHIPPED_RESULTS).table(OP, gpu).rows
    if not rows:
        pytest.skip(f"no decode table ships for {gpu.name}")
    kernels = {(c, cache): shape(40, 1, 3, kv_dtype=cache) for c in SPACE.fallbacks for cache in ("bf16", "fp8")}
    kernels |= {(SPACE.candidate(row.variant, row.config), row.shape["kv_dtype"]): row.shape for row in rows}
    builds = []
    for (candidate, _), tuned in kernels.items():
        taken = [one for one in small_shapes(tuned) if not SPACE.broken_constraint(candidate, one, gpu)]
        assert taken or candidate in SPACE.fallbacks, f"{candidate} takes no small call"
        builds += [(builder.build(SPACE, candidate, one, gpu.arch), one) for one in taken]
    return [(str(build.result().folder), one) for build, one in builds]


def test_no_kernel_strays_or_races(jobs, tool):
    require_clean(tool, "tests.ops.mla_decode.winners", jobs)
