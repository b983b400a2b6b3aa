"""A sparse layer's fused decode step under compute-sanitizer, which runs this module."""

import copy

from autotune.codegen.builder import Builder
from tests.layer.serving import requests_for
from tests.layer.sparse_serving import SparseServer
from tests.layer.test_sparse_fused import MODELS, NAMES, layers_of
from tests.packages import untuned_package
from tests.sanitizer import MARKS, require_clean

pytestmark = MARKS


def test_no_kernel_strays_or_races(tool):
    require_clean(tool, "tests.layer.test_sparse_sanitizer", [])


if __name__ == "__main__":
    with Builder() as builder:
        package = untuned_package(builder, NAMES)
    for model, scaled in [("v3.2-wide", False), ("glm-odd", True)]:
        config, full, shared = layers_of(package, model, "cuda")
        steps = [(130, 1, 0), (1, 1, 0), (3, 2, 3)]
        server = SparseServer(requests_for(config, steps, MODELS[model][2], "cuda"), scaled, 1)
        for counts in steps:
            follower = copy.deepcopy(server)
            server.step(full, counts, 1, 2)
            follower.step(shared, counts, 1, 2, selection=server.selections[-1])
