"""The layer's fused steps: their gates on the CPU, their kernels compiled here, and run where there is a GPU."""

import functools
import itertools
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
from autotune.runtime.reference.codes import quantized
from autotune.runtime.reference.decode import decode
from autotune.runtime.reference.layer import turned
from autotune.runtime.reference.products import fp8_gemm
from autotune.runtime.selection import Gpu
from autotune.runtime.signature import describe
from autotune.runtime.tensors import DTYPES
from autotune.workloads.models import deploy
from tests.covering import space_of
from tests.layer.glue import REFERENCES, Inputs, prepare

H100 = Gpu("H100", 90, 132, 232448)
# Between them they have every model's sizes, each dtype, each tile of tokens and both schedules.
CASES = {
    "v3": ("deepseek-v3", 8, {"fp8_weights": False}, 1, 8192, 1),
    "v3-fp8": ("deepseek-v3", 8, {"fp8_cache": True}, 8, 8192, 1),
    "v3-wide": ("deepseek-v3", 4, {"dtype": "fp16"}, 32, 131072, 1),
    "glm": ("glm-4.7-flash", 1, {"dtype": "fp16", "fp8_cache": True}, 16, 1024, 1),
    "lite": ("deepseek-v2-lite", 1, {}, 32, 1024, 1),
    "v3-drafts": ("deepseek-v3", 8, {}, 8, 8192, 3),
    "glm-drafts": ("glm-4.7-flash", 1, {"fp8_weights": True}, 2, 8192, 8),
    "v3-many": ("deepseek-v3", 16, {"fp8_cache": True}, 300, 8192, 2),
    "v3-whole": ("deepseek-v3", 1, {"dtype": "fp16"}, 3, 8192, 50),
    "v3-lone": ("deepseek-v3", 1, {"fp8_cache": True}, 1, 131072, 2),
    "kimi-drafts": ("kimi-k2", 8, {}, 1, 131072, 5),
    "glm-few": ("glm-4.7-flash", 1, {"dtype": "fp16"}, 2, 8192, 2),
    "lite-few": ("deepseek-v2-lite", 2, {"fp8_weights": True}, 3, 1024, 1),
}
TIPPED_CODES = 0.03  # the error of a whole step, in which some of the e4m3 codes before o_proj round the other way
MOST_TOKENS = {"queries": 32, "whole": 8}
STEPS_OF_CASES = [
    (case, step)
    for case, (*_, batch, _, q_len) in CASES.items()
    for step in FUSES
    if (step != "attend" or q_len == 1) and batch * q_len <= MOST_TOKENS.get(step, batch * q_len)
]


def layer_shape(case):
    name, tp, changes, batch, kv_len, q_len = CASES[case]
    [key] = OPERATION.keys_for(replace(deploy(name, tp), **changes))
    return {"q_len": q_len, "batch": batch, "kv_len": kv_len, **key}


def sampled(case, step, gpu):
    """The first and the last kernel that the layer would try, which differ in every knob."""
    space, shape = space_of(STEPS[step]), step_shapes(layer_shape(case))[step]
    offered = space.offered(shape, gpu)
    return space, shape, offered[:1] + offered[1:][-1:]


def absorb_in_torch(x, heads_of, key, w_uk, q, lengths, places, kv_len, q_len, slip=None, q_norm=None, **given):
    """It rounds wherever a kernel does."""
    inputs = Inputs(torch.cat([x.flatten(1), key], 1), q_norm, *map(given.pop, Inputs._fields[2:]))
    plan = prepare(REFERENCES, inputs, Schedule(kv_len, q_len), **given)
    heads = heads_of(inputs.qkv[:, : -MLA.width]).view(len(x), len(w_uk), -1)
    if slip == "channel":
        heads[..., -MLA.rope - 1] = 0
    q_nope, q_rope = heads.split([w_uk.shape[1], MLA.rope], 2)
    rope = turned(q_rope, plan.turns[:, None], given["interleaved"] != (slip == "pairs"))
    rows = torch.cat([torch.einsum("thp,hpc->thc", q_nope.float(), w_uk.float()), rope], 2)[plan.sources]
    if slip != "junk":
        rows[plan.sources < 0] = 0
    q[:], lengths[:], places[:] = rows.view(q.shape), plan.lengths, plan.places


def pre_in_torch(x, is_settled, **given):
    absorb_in_torch(x, lambda heads: heads, **given)


def queries_in_torch(x, weight, weight_scale, ue8m0, w_uk, **given):
    def heads_of(normed):
        product = (normed.float() @ weight.float().T).to(x.dtype)
        if weight_scale is not None:
            fp8_gemm(normed, weight, weight_scale, None, ue8m0, product)
        return product[:, -len(w_uk) * (w_uk.shape[1] + MLA.rope) :]

    absorb_in_torch(x, heads_of, w_uk=w_uk, **given)


def post_in_torch(x, places, w_uv, quantizes, ue8m0, out, scales=None, slip=None):
    channels = slice(int(slip == "channel"), None)
    heads = torch.einsum("thc,hvc->thv", x[places][..., channels].float(), w_uv[..., channels].float()).to(x.dtype)
    if slip != "padding":
        heads[places < 0] = 0
    if quantizes:
        codes, scales[:] = quantized(heads.flatten(1), ue8m0)
        heads = codes.view(heads.shape)
    out[:] = heads


def attend_in_torch(q, q_rope, kv_cache, block_table, seq_lens, cu_seqlens, w_uv, out, slip=None, **given):
    attended, lse = q.new_empty((*q.shape[:3], MLA.latent)), torch.empty(q.shape[:3])
    scales = given["softmax_scale"], float(given.get("kv_scale", 1))
    lengths = seq_lens - int(slip == "key")
    decode(q, q_rope, kv_cache, block_table, lengths, None, attended, lse, *scales, True, given["max_seq_len"])
    served = cu_seqlens.diff() > 0
    if slip != "padding":
        out.zero_()
    out[cu_seqlens[:-1][served]] = torch.einsum("bhc,hvc->bhv", attended[served, 0].float(), w_uv.float()).to(out.dtype)


def whole_in_torch(x, qkv_a, qkv_a_scale, q_b, q_b_scale, o, o_scale, w_uv, out, softmax_scale, slip=None, **given):
    def product(rows, weight, scale):
        result = (rows.float() @ weight.float().T).to(x.dtype)
        if scale is not None:
            fp8_gemm(rows, weight, scale, None, given["ue8m0"], result)
        return result

    qkv = product(x, qkv_a, qkv_a_scale)
    q = x.new_empty(len(given["seq_lens"]), given["q_len"], len(w_uv), MLA.width)
    plan = {"lengths": torch.empty(len(q), dtype=torch.int32), "places": torch.empty(len(x), dtype=torch.int32)}
    weights = {"weight": q_b, "weight_scale": q_b_scale}
    cache = given["kv_cache"].clone() if slip == "cache" else given["kv_cache"]
    q_a = x if given["q_norm"] is None else qkv[:, : -MLA.width]
    queries_in_torch(q_a, **weights, key=qkv[:, -MLA.width :], q=q, **plan, **given | {"kv_cache": cache})
    attended, lse = q.new_empty((*q.shape[:3], MLA.latent)), torch.empty(q.shape[:3])
    settings = softmax_scale, float(given["kv_scale"] or 1), slip != "mask", given["kv_len"]
    decode(*q.split(MLA.latent, 3), cache, given["block_table"], plan["lengths"], None, attended, lse, *settings)
    heads = x.new_empty(len(x), *w_uv.shape[:2])
    post_in_torch(attended.flatten(0, 1), plan["places"], w_uv, False, False, heads, slip=slip)
    out[:] = product(heads.flatten(1), o, o_scale)


@pytest.mark.parametrize("case", ["v3-fp8", "glm", "lite"])
def test_the_gate_of_a_whole_step_passes_rounding_and_catches_a_slip(case):
    sizes = {"heads": 3, "k": 512, "batch": 2, "q_len": 4, "kv_len": 40}
    shape, own = step_shapes(layer_shape(case) | sizes)["whole"], problem("layer_whole")
    for seed in range(8):
        random.seed(seed), torch.manual_seed(seed)
        assert gate.verify(own, whole_in_torch, shape, "cpu") < 0.01
    for slip in ("cache", "mask", "padding"):
        with pytest.raises(gate.Wrong):
            gate.verify(own, functools.partial(whole_in_torch, slip=slip), shape, "cpu")


@pytest.mark.parametrize("case", ["v3-fp8", "glm", "lite"])
@pytest.mark.parametrize(
    ("step", "q_len", "function", "slips"),
    [
        ("pre", 3, pre_in_torch, ["channel", "pairs", "junk"]),
        ("queries", 1, queries_in_torch, ["channel", "pairs"]),
        ("queries", 4, queries_in_torch, ["junk"]),
        ("post", 3, post_in_torch, ["channel", "padding"]),
        ("attend", 1, attend_in_torch, ["key", "padding"]),
    ],
)
def test_the_gate_passes_rounding_and_catches_a_slip(case, step, q_len, function, slips):
    random.seed(0), torch.manual_seed(0)
    shape = step_shapes(layer_shape(case) | {"heads": 3, "batch": 8, "q_len": q_len, "kv_len": 300})[step]
    own = problem(STEPS[step])

    assert gate.verify(own, function, shape, "cpu") < 0.01
    for slip in slips:
        with pytest.raises(gate.Wrong):
            gate.verify(own, lambda slip=slip, **tensors: function(**tensors, slip=slip), shape, "cpu")


@pytest.mark.parametrize("step", FUSES)
def test_each_size_compiles_without_spills(builder, step):
    names = ("v3", "glm-few") if step == "whole" else ("v3-wide", "glm", "lite")
    cases = [sampled(case, step, H100) for case in names]
    builds = [builder.build(space, kernels[-1], shape, H100.arch) for space, shape, kernels in cases]
    assert [build.result().spills for build in builds] == [0] * len(cases)


@pytest.mark.gpu
@pytest.mark.parametrize(("case", "step"), STEPS_OF_CASES)
def test_a_kernel_passes_the_gate_with_any_number_of_rows_and_sequences(builder, case, step):
    space, top, kernels = sampled(case, step, describe_gpu(0))
    if not kernels:
        pytest.skip("only Hopper has these")
    for candidate in kernels:
        function = pinned(space.op.name, builder.build(space, candidate, top, 90).result().folder, dirty_scratch=True)
        most = layer_shape(case)["batch"]
        for batch, tokens in itertools.product([1, most, random.randint(1, most)], [1, top["tokens"]]):
            shape = step_shapes(layer_shape(case) | {"batch": batch})[step] | {"tokens": tokens}
            shape |= {"page_size": random.choice([1, 48, 64])}
            error = gate.verify(problem(space.op.name), function, shape, "cuda")
            assert error < (TIPPED_CODES if step == "whole" else 0.01), (candidate, shape)


@pytest.mark.gpu
@pytest.mark.parametrize("form", space_of("layer_q_norm").op.forms, ids=describe)
@pytest.mark.parametrize("k", [40, 776, 1536, 2048])
def test_the_queries_are_normed_and_quantized(builder, form, k):
    """Each RMS and weight is a power of two, so that nothing lies near a tie."""
    if describe_gpu(0).arch != 90:
        pytest.skip("only Hopper has it")
    space, wide, quantizes = space_of("layer_q_norm"), torch.randn(3, k + 8, device="cuda"), form["out_dtype"] == "fp8"
    norm = pinned(space.op.name, builder.build(space, space.fallbacks[0], form, 90).result().folder)
    rms, weight = wide.new_tensor([[0.5], [1], [4]]), 2.0 ** torch.randint(-2, 3, (k,), device="cuda")
    x = (wide * wide[:, :k].square().mean(1, keepdim=True).rsqrt() * rms).to(DTYPES[form["dtype"]])[:, :k]
    normed = (x / rms * weight).to(x.dtype)
    for ue8m0 in (False, True):
        out, scales = norm(x, weight, eps=1e-6, quantizes=quantizes, ue8m0=ue8m0)

        wanted, wanted_scales = quantized(normed, ue8m0) if quantizes else (normed, None)
        steps = (gate.bits(out).int() - gate.bits(wanted).int()).abs()
        assert out.dtype == wanted.dtype and steps.max() <= 1 and steps.float().mean() < 0.01
        torch.testing.assert_close(scales, wanted_scales, rtol=0, atol=0)
