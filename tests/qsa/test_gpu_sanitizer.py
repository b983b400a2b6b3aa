"""A sample of the scores' configs under compute-sanitizer."""

from autotune.runtime.launcher import describe_gpu
from tests.qsa.sample import FOR_DECODE, SPACE
from tests.sanitizer import MARKS, require_clean

pytestmark = MARKS

FORM = {"dtype": "bf16"}


def test_no_kernel_strays_or_races(builder, tool):
    builds = [builder.build(SPACE, c, FORM, describe_gpu(0).arch) for c in (*SPACE.fallbacks, *FOR_DECODE)]
    require_clean(tool, "tests.sparse.small", [("qsa_scores", str(build.result().folder), FORM) for build in builds])
