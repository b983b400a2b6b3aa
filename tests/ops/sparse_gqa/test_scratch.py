"""scratch_bytes of sparse_gqa, whose shapes do not give the caches' capacity."""

import pytest

from autotune.ops import operation
from autotune.runtime.dispatch import Dispatcher
from autotune.runtime.plans import load_plan
from autotune.runtime.selection import Catalog, Group, Row
from autotune.spaces.space import load_space
from tests.samples import H100

OP = operation("sparse_gqa")
SHAPE = OP.checked_shape({"heads": 24, "kv_heads": 2, "batch": 1, "q_len": 8192, "kv_dtype": "int8"}, "")


@pytest.mark.parametrize("batch", [1, 256], ids=["any_cache", "only_small_caches_fit_the_kernel"])
def test_the_bound_holds_for_masks_at_any_capacity(builder, batch):
    space, shape = load_space(OP), {**SHAPE, "batch": batch}
    masked = next(candidate for candidate in space.feasible(SHAPE, H100) if candidate.variant == "masked")
    folder = builder.build(space, masked, OP.form(SHAPE), H100.arch).result().folder
    catalog = Catalog({H100: [Group(OP.key(SHAPE), [Row(OP.sizes(SHAPE), folder.name)])]}, {})
    plan, timed = load_plan(folder), OP.signature.dense_call(**shape)
    calls = [timed._replace(capacity=capacity) for capacity in (64, 4096, 8192, 32768, 1 << 20)]

    bound = Dispatcher(OP.signature, catalog, folder.parent).scratch_bytes(shape)

    taken = [plan.scratch_bytes(call, H100) for call in calls if not plan.broken_constraint(call, H100)]
    assert min(taken) < max(taken) <= bound <= batch * (64 << 20)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"kv_dtype": "fp8"}, ValueError, "kv_dtype must be bf16 or fp16 or int8, not 'fp8'"),
        ({"head_dim": "256"}, TypeError, "head_dim must be an int, not str"),
    ],
)
def test_a_wrong_size_is_named(kernels, change, error, message):
    with pytest.raises(error, match=message):
        kernels.scratch_bytes("sparse_gqa", **SHAPE | change)
