"""layer_queries and layer_attend: their gates on the CPU, their kernels compiled here, and run where there is a GPU."""

import random
from dataclasses import replace

import pytest
import torch

from autotune.measure import gate
from autotune.measure.pinned import pinned
from autotune.ops.layer_step import OPERATION
from autotune.ops.layer_step.steps import step_shapes
from autotune.ops.problem import problem
from autotune.runtime.formats import MLA
from autotune.runtime.launcher import describe_gpu
from autotune.runtime.layer.schedule import Schedule
from autotune.runtime.layer.signature import FUSES, STEPS
from autotune.runtime.reference.decode import decode
from autotune.runtime.reference.layer import turned
from autotune.runtime.reference.products import fp8_gemm
from autotune.runtime.selection import Gpu
from autotune.workloads.models import deploy
from tests.covering import space_of
from tests.layer.glue import REFERENCES, Inputs, prepare

H100 = Gpu("H100", 90, 132, 232448)
# Between them they have every model's sizes, each dtype, each tile of tokens and both schedules.
CASES = {
    "v3": ("deepseek-v3", 8, {"fp8_weights": False}, 1, 8192),
    "v3-fp8": ("deepseek-v3", 8, {"fp8_cache": True}, 8, 8192),
    "v3-wide": ("deepseek-v3", 4, {"dtype": "fp16"}, 32, 131072),
    "glm": ("glm-4.7-flash", 1, {"dtype": "fp16", "fp8_cache": True}, 16, 1024),
    "lite": ("deepseek-v2-lite", 1, {}, 32, 1024),
}


def layer_shape(case):
    name, tp, changes, batch, kv_len = CASES[case]
    [key] = OPERATION.keys_for(replace(deploy(name, tp), **changes))
    return {"q_len": 1, "batch": batch, "kv_len": kv_len, **key}


def sampled(case, step, gpu):
    """The first and the last kernel that the layer would try, which differ in every knob."""
    space, shape = space_of(STEPS[step]), step_shapes(layer_shape(case))[step]
    offered = space.offered(shape, gpu)
    return space, shape, offered[:1] + offered[1:][-1:]


def queries_in_torch(x, key, weight, weight_scale, w_uk, q, lengths, places, kv_len, ue8m0, slip=None, **given):
    """It rounds wherever a kernel does."""
    inputs = Inputs(torch.cat([x, key], 1), *map(given.pop, Inputs._fields[1:]))
    plan = prepare(REFERENCES, inputs, Schedule(kv_len, 1), **given)
    normed, (heads, nope, _) = inputs.qkv[:, : -MLA.width], w_uk.shape
    product = (normed.float() @ weight.float().T).to(x.dtype)
    if weight_scale is not None:
        fp8_gemm(normed, weight, weight_scale, None, ue8m0, product)
    if slip == "channel":
        product[:, -MLA.rope - 1] = 0
    q_nope, q_rope = product[:, -heads * (nope + MLA.rope) :].view(len(x), heads, -1).split([nope, MLA.rope], 2)
    rope = turned(q_rope, plan.turns[:, None], given["interleaved"] != (slip == "pairs"))
    q[:, 0] = torch.cat([torch.einsum("thp,hpc->thc", q_nope.float(), w_uk.float()), rope], 2)[plan.sources]
    lengths[:], places[:] = plan.lengths, plan.places


def attend_in_torch(q, q_rope, kv_cache, block_table, seq_lens, cu_seqlens, w_uv, out, slip=None, **given):
    attended, lse = q.new_empty((*q.shape[:3], MLA.latent)), torch.empty(q.shape[:3])
    scales = given["softmax_scale"], float(given.get("kv_scale", 1))
    lengths = seq_lens - int(slip == "key")
    decode(q, q_rope, kv_cache, block_table, lengths, None, attended, lse, *scales, True, given["max_seq_len"])
    served = cu_seqlens.diff() > 0
    if slip != "padding":
        out.zero_()
    out[cu_seqlens[:-1][served]] = torch.einsum("bhc,hvc->bhv", attended[served, 0].float(), w_uv.float()).to(out.dtype)


@pytest.mark.parametrize("case", ["v3-fp8", "glm", "lite"])
@pytest.mark.parametrize(
    ("step", "function", "slips"),
    [("queries", queries_in_torch, ["channel", "pairs"]), ("attend", attend_in_torch, ["key", "padding"])],
)
def test_the_gate_passes_rounding_and_catches_a_slip(case, step, function, slips):
    random.seed(0), torch.manual_seed(0)
    shape = step_shapes(layer_shape(case) | {"heads": 3, "batch": 8, "kv_len": 300})[step]
    own = problem(STEPS[step])

    assert gate.verify(own, function, shape, "cpu") < 0.01
    for slip in slips:
        with pytest.raises(gate.Wrong):
            gate.verify(own, lambda slip=slip, **tensors: function(**tensors, slip=slip), shape, "cpu")


@pytest.mark.parametrize("step", FUSES)
def test_each_size_compiles_without_spills(builder, step):
    cases = [sampled(case, step, H100) for case in ("v3-wide", "glm", "lite")]
    builds = [builder.build(space, kernels[-1], shape, H100.arch) for space, shape, kernels in cases]
    assert [build.result().spills for build in builds] == [0] * len(cases)


@pytest.mark.gpu
@pytest.mark.parametrize("step", FUSES)
@pytest.mark.parametrize("case", CASES)
def test_a_kernel_passes_the_gate_with_any_number_of_rows_and_sequences(builder, case, step):
    space, top, kernels = sampled(case, step, describe_gpu(0))
    if not kernels:
        pytest.skip("only Hopper has these")
    for candidate in kernels:
        function = pinned(space.op.name, builder.build(space, candidate, top, 90).result().folder, dirty_scratch=True)
        sizes = [1, top["batch"], random.randint(1, top["batch"])]
        for batch, tokens in [(batch, tokens) for batch in sizes for tokens in sizes[:2]]:
            shape = top | {"batch": batch, "tokens": tokens, "page_size": random.choice([1, 48, 64])}
            assert gate.verify(problem(space.op.name), function, shape, "cuda") < 0.01, (candidate, shape)
