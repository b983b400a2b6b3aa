"""A plan's clusters, scalars, optional tensors and scratch, run against a device that only records."""

from types import SimpleNamespace

import pytest

from autotune.codegen.plan import Resolved
from autotune.ops import operation
from autotune.runtime.plans import load_plan
from autotune.spaces.space import load_space
from tests.samples import H100, write_space

OP = operation("mla_decode")
SHAPE = {"heads": 16, "q_len": 1, "kv_len": 64, "dtype": "fp16", "kv_dtype": "fp8"}
LAUNCH = {"entry": "fill", "grid": [48], "cluster": "batch", "args": ["kv_scale", "softmax_scale", "kv_bytes"]}
SCRATCH = {"parts": {"when": "kv_bytes == 1", "dtype": "dtype", "shape": ["rows"]}}


@pytest.fixture
def plan(tmp_path, request):
    file, launches = {"op": OP.name, "fallbacks": []}, [LAUNCH | getattr(request, "param", {})]
    space = load_space(OP, [write_space(tmp_path, file=file, constraints={}, scratch=SCRATCH, launches=launches)])
    resolved = Resolved(space.variants["tiny"], space.candidate("tiny", {"tile": 8}), OP.form(SHAPE), H100.arch)
    (tmp_path / "plan.py").write_text(resolved.plan())
    return load_plan(tmp_path)


def call(batch):
    return OP.signature.dense_call(**SHAPE, batch=batch)


def test_a_launch_gets_its_cluster_a_null_pointer_and_a_float(plan):
    seen = []
    device = SimpleNamespace(
        launch=lambda entry, **options: lambda *arguments: seen.append((options["cluster"], *arguments)),
        scratch=lambda *layout: seen.append(layout),
    )

    plan.bind(call(12), H100, device)(**dict.fromkeys(OP.signature.tensors), softmax_scale=2.0, kv_factor=1.0)

    assert seen == [([16], "fp16"), (12, 0, 2.0, 1)]
    assert plan.scratch_bytes(call(12), H100) == 32


@pytest.mark.parametrize("plan", [{"when": "tile == 8 and batch > 4"}], indirect=True)
def test_a_launch_may_depend_on_the_call(plan):
    seen = []
    device = SimpleNamespace(launch=lambda _, cluster, **__: lambda *_: seen.append(cluster), scratch=lambda *_: None)

    for batch in (4, 6):
        plan.bind(call(batch), H100, device)(**dict.fromkeys(OP.signature.tensors), softmax_scale=2.0, kv_factor=1.0)

    assert seen == [6]
    assert "a launch whose `when` holds" in plan.broken_constraint(call(4), H100)
    assert not plan.broken_constraint(call(6), H100)


@pytest.mark.parametrize(
    ("plan", "more"),
    [({}, {}), ({"cooperative": "tile == 16"}, {}), ({"cooperative": "tile == 8"}, {"cooperative": True})],
    indirect=["plan"],
)
def test_a_launch_is_told_of_cooperation_only_where_it_is_set(plan, more):
    seen = []

    plan.bind(call(12), H100, SimpleNamespace(launch=lambda entry, **options: seen.append(options)))

    assert seen == [{"grid": [48], "threads": 128, "shared": 0, "chained": False, "cluster": 12, **more}]


def test_a_cluster_must_divide_the_grid_and_fit_the_card(plan):
    broken = [plan.broken_constraint(call(batch), H100) for batch in (16, 5, 24)]

    assert broken == [None, "whole clusters in launches[0].grid[0]", "a smaller launches[0].cluster"]
