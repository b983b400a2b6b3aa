"""The layer's fused kernels under compute-sanitizer, which runs this module to put them through the gate."""

import json
import sys
from pathlib import Path

from autotune.measure import gate
from autotune.measure.pinned import pinned
from autotune.ops.problem import problem
from autotune.runtime.launcher import describe_gpu
from tests.layer_tuning.test_fused_kernels import STEPS_OF_CASES, sampled
from tests.sanitizer import MARKS, require_clean

pytestmark = MARKS
SMALL = {"heads": 3, "batch": 3, "tokens": 7, "rows": 6, "kv_len": 300}


def test_no_fused_kernel_strays_or_races(builder, tool):
    jobs = []
    for space, top, kernels in (sampled(case, step, describe_gpu(0)) for case, step in STEPS_OF_CASES):
        shape = top | {name: min(top[name], most) for name, most in SMALL.items() if name in top}
        jobs += [
            (space.op.name, str(builder.build(space, one, top, 90).result().folder), shape) for one in kernels[-1:]
        ]
    require_clean(tool, "tests.layer_tuning.test_gpu_sanitizer", jobs)


if __name__ == "__main__":
    for op, folder, shape in json.loads(sys.argv[1]):
        gate.verify(problem(op), pinned(op, Path(folder)), shape, "cuda")
