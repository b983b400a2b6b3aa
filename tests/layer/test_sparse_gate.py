"""The two kernels that only a sparse layer's fused step has, through the gate."""

import functools
import itertools
import random
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import layer_norm, pad

from autotune.measure import gate
from autotune.measure.pinned import pinned
from autotune.ops.layer_gen_pre import problem as gen_pre
from autotune.ops.problem import Expected
from autotune.ops.qkv_a_gemm.problem import SUMMING_NOISE
from autotune.runtime.formats import INDEX, MLA, MLA_SCALED
from autotune.runtime.launcher import describe_gpu
from autotune.runtime.reference.codes import E4M3, indexer_parts, quantized, unpacked_rows
from autotune.runtime.reference.layer_index import EPS, mixed
from autotune.runtime.signature import describe
from autotune.runtime.tensors import DTYPES
from tests.covering import space_of

NORM, PRE = space_of("layer_index_norm"), space_of("layer_sparse_pre")
TOP_K, UNWRITTEN = 2100, 0x11


def exactly(value, junk=None):
    return Expected(value.float() if junk is None else value.float().masked_fill(junk, 0), torch.zeros(()), junk)


def to_a_code(value, scale):
    """Half a step of e4m3, and a little for a value that was first rounded to 16 bits."""
    return Expected(value, value.abs() * (2**-4 + 2**-7) + scale * 2**-8)


def problem_of(inputs, expected, dtypes):
    """It is made on the CPU. An answer named in `dtypes` is an output."""
    on_gpu = {name: Expected(*(part.cuda() for part in one if part is not None)) for name, one in expected.items()}
    outputs = {name: torch.empty_like(on_gpu[name].value, dtype=dtype).contiguous() for name, dtype in dtypes.items()}
    answers = dict(inputs=lambda *_: gen_pre.moved(inputs, "cuda"), outputs=lambda *_: outputs)
    return SimpleNamespace(**answers, expected=lambda _: on_gpu, as_served=lambda function: function)


def norm_question(form, tokens, k, channels, hidden_size):
    """Each RMS and weight is a power of two, so that nothing lies near a tie."""
    dtype, x, weight = DTYPES[form["dtype"]], torch.randn(tokens, k), 2.0 ** torch.randint(-2, 3, (k,))
    x = (x * x.square().mean(1, keepdim=True).rsqrt() * 4).to(dtype)
    hidden, index_kw = torch.randn(tokens, hidden_size).to(dtype), torch.randn(channels, hidden_size).to(dtype)
    inputs = dict(x=x, weight=weight, hidden=hidden, index_kw=index_kw, eps=1e-6, ue8m0=random.random() < 0.5)
    inputs["quantizes"], normed = form["out_dtype"] == "fp8", (x.float() / 4 * weight).to(dtype)
    halves = (one.double().split(1024, 1) for one in (hidden, pad(index_kw, (0, 0, 0, -channels % 32))))
    parts = torch.stack([rows @ matrix.T for rows, matrix in zip(*halves, strict=True)], 1).float()
    expected, dtypes = {"parts": Expected(parts, torch.tensor(32 * SUMMING_NOISE))}, {"parts": torch.float32}
    if inputs["quantizes"]:
        codes, scales = quantized(normed, inputs["ue8m0"])
        expected |= {"out": Expected(codes.float(), codes.float().abs() / 8 + 2**-9), "scales": exactly(scales)}
        return inputs, expected, dtypes | {"out": E4M3, "scales": torch.float32}
    expected["out"] = Expected(normed.float(), normed.float().abs() * torch.finfo(dtype).eps + 2**-24)
    return inputs, expected, dtypes | {"out": dtype}


def pre_question(form, batch, q_len, tokens, heads, nope, index_heads):
    """The caches are also given as the values that they hold."""
    shape, dtype = dict(form, batch=batch, q_len=q_len, tokens=tokens, heads=heads, nope=nope), DTYPES[form["dtype"]]
    inputs = dict(gen_pre.inputs(shape, "cpu"), kv_scale=None, topk=TOP_K)
    del inputs["is_settled"]
    keys = gen_pre.outputs(shape | {"kv_dtype": form["dtype"]}, "cpu")["kv_cache"].fill_(torch.nan)
    plan = gen_pre.prepared(inputs | {"q_norm": None}, inputs["key"].clone(), keys)
    is_new, keys, rows = ~keys.isnan().any(2, keepdim=True), keys.float().nan_to_num(0), batch * q_len
    positions = (plan.lengths[:, None] - torch.arange(q_len, 0, -1)).flatten()
    is_cached, is_scaled = (plan.sources >= 0) & (positions >= 0), form["kv_dtype"] == "fp8"
    width, kind = (MLA_SCALED.row, torch.uint8) if is_scaled else (MLA.width, dtype)
    inputs["kv_cache"] = torch.full((*keys.shape[:2], width), UNWRITTEN, dtype=kind)
    rounded = Expected(keys, keys.abs() * 2**-7 + gen_pre.ANGLE_NOISE)
    if is_scaled:
        rounded.tolerance[..., : MLA.latent] = to_a_code(keys[..., : MLA.latent], 2**-4).tolerance
    lists = torch.full((rows + 1, TOP_K), -1)
    is_spare = (torch.arange(rows + 1) == rows)[:, None]
    expected = {
        "q": gen_pre.absorbed(inputs["x"].float(), dtype, plan),
        "kv_cache": exactly(inputs["kv_cache"], is_new),
        "keys": rounded._replace(junk=~is_new),
        "lengths": exactly(plan.lengths * (plan.lengths > TOP_K)),
        "places": exactly(plan.places),
        "list_rows": exactly(plan.places.where(plan.places >= 0, rows)),
        "ends": exactly((positions + 1) * is_cached),
        "seq_ids": exactly(torch.arange(rows) // q_len),
        "picks": exactly(lists, ~is_spare),
    }
    dtypes = dict.fromkeys(("lengths", "places", "list_rows", "ends", "seq_ids", "picks"), torch.int32)
    dtypes |= {"q": dtype, "keys": torch.float32}
    if not index_heads:
        inputs["selection"] = torch.randint(-1, 1 << 20, (tokens, TOP_K + 1), dtype=torch.int32)[:, 1:]
        lists[:-1] = inputs["selection"][plan.sources].where(plan.sources[:, None] >= 0, -1)
        return inputs, expected | {"picks": exactly(lists)}, dtypes

    flags = {name: random.random() < 0.5 for name in ("index_interleaved", "hadamard", "ue8m0")}
    parts = torch.randint(-20, 21, (tokens, 9, 32 * (5 + index_heads // 32))) / 16  # whose sums need no rounding
    inputs |= flags | dict(index_q=torch.randn(tokens, index_heads, INDEX.width).to(dtype), parts=parts)
    inputs["index_norm"] = torch.rand(2, INDEX.width) + 0.5
    inputs["index_cache"] = torch.full((len(keys), gen_pre.PAGE_SIZE * INDEX.row), UNWRITTEN, dtype=torch.uint8)
    mixing = SimpleNamespace(interleaved=flags["index_interleaved"], hadamard=flags["hadamard"])
    sums, is_junk = parts.sum(1), (plan.sources < 0).view(batch, q_len, 1, 1)
    queries = mixed(inputs["index_q"].float(), plan.turns[:, None], mixing)
    queries *= sums[:, INDEX.width :][:, :index_heads, None] * (index_heads * INDEX.width) ** -0.5
    queries = queries[plan.sources].unflatten(0, (batch, q_len)).masked_fill(is_junk, 0)
    index_keys, written = torch.zeros(*keys.shape[:2], INDEX.width), torch.zeros_like(inputs["index_cache"])
    token, position = plan.sources[is_cached], positions[is_cached]
    page = inputs["block_table"][torch.arange(rows)[is_cached] // q_len, position // gen_pre.PAGE_SIZE]
    normed = layer_norm(sums[token, : INDEX.width], [INDEX.width], *inputs["index_norm"], EPS)
    index_keys[page, position % gen_pre.PAGE_SIZE] = mixed(normed, plan.turns[token], mixing)
    for part in indexer_parts(written):
        part[page, position % gen_pre.PAGE_SIZE] = 1
    expected |= {
        "index_cache": exactly(inputs["index_cache"], written.bool()),
        "index_keys": to_a_code(index_keys, index_keys.abs().amax(2, keepdim=True) / 224)._replace(junk=~is_new),
        "queries": to_a_code(queries, queries.abs().amax(3, keepdim=True) / 224)._replace(junk=is_junk),
    }
    return inputs, expected, dtypes | {"index_keys": torch.float32, "queries": torch.float32}


def with_values(kernel, keys, index_keys=None, queries=None, **tensors):
    made = dict(zip(PRE.op.signature.results, kernel(**tensors), strict=True))
    cache = tensors["kv_cache"]
    keys[:] = unpacked_rows(cache, torch.float32) if cache.itemsize == 1 else cache
    assert made["attended"][-1].isnan().all()
    if queries is not None:
        codes, scales = (part.contiguous() for part in indexer_parts(tensors["index_cache"]))
        index_keys[:] = codes.view(E4M3).float() * scales.view(torch.float32)
        queries[:] = made["codes"].float() * made["weights"][..., None]


def kernel_of(builder, space, candidate, form):
    if describe_gpu(0).arch != 90:
        pytest.skip("only Hopper has it")
    return pinned(space.op.name, builder.build(space, candidate, form, 90).result().folder)


@pytest.mark.parametrize("space", [NORM, PRE], ids=lambda space: space.op.name)
def test_each_compiles_without_spills(builder, space):
    builds = [builder.build(space, *one, 90) for one in itertools.product(space.fallbacks, space.op.forms)]
    assert [build.result().spills for build in builds] == [0] * len(builds)


@pytest.mark.gpu
@pytest.mark.parametrize("form", NORM.op.forms, ids=describe)
def test_the_norm_and_the_indexers_product(builder, form):
    kernel = kernel_of(builder, NORM, NORM.fallbacks[0], form)
    for sizes in [(1, 1536, 192, 7168), (300, 2048, 160, 6144), (17, 40, 134, 200), (70, 776, 198, 9224)]:
        assert gate.verify(problem_of(*norm_question(form, *sizes)), kernel, {}, "cuda") < 0.01


@pytest.mark.gpu
@pytest.mark.parametrize("candidate", PRE.fallbacks, ids=str)
@pytest.mark.parametrize("form", PRE.op.forms, ids=describe)
def test_the_queries_the_caches_and_the_plan(builder, form, candidate):
    kernel = functools.partial(with_values, kernel_of(builder, PRE, candidate, form))
    for batch, index_heads in itertools.product([(1, 1, 1), (5, 3, 18), (70, 2, 140)], [0, 6, 64, 70]):
        question = pre_question(form, *batch, 3, candidate.config["tile_nope"], index_heads)
        assert gate.verify(problem_of(*question), kernel, {}, "cuda") < 0.05
