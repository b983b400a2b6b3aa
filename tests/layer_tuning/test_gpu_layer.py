"""The layer with its fused kernels, against the same layer without them."""

import copy
import functools
import importlib

import pytest
import torch

from autotune.measure import layer_problem
from autotune.measure.layer_on_gpu import one_row
from autotune.ops.layer_step.steps import deployment_of, step_shapes
from autotune.runtime import layer as names
from autotune.runtime.launcher import describe_gpu
from autotune.runtime.layer.signature import STEPS
from autotune.workloads.layer import LayerCall
from tests.covering import space_of
from tests.layer.models import checkpoint, config_of, quantized
from tests.layer.repeats import require_same_bits_under_load
from tests.layer.serving import E4M3_ERROR, FP16_ERROR, Server, error, requests_for
from tests.packages import untuned_package

pytestmark = pytest.mark.gpu

PROMPTS = 700, 63, 0, 129
# By q_len, the new tokens of each step.
DECODES = {
    1: [(1, 1, 1, 1), (1, 0, 1, 1), (0, 0, 0, 0), (0, 1, 1, 0)],
    3: [(3, 3, 3, 3), (1, 0, 3, 2), (0, 0, 0, 0), (0, 3, 1, 0)],
}
# With None there is no row, and so the usual fusions run.
FUSIONS = [(1, ["queries"]), (1, ["attend"]), (1, ["queries", "attend"]), (1, ["pre", "attend"]),
           (3, ["pre"]), (3, ["post"]), (3, ["queries", "post"]), (1, ["whole"]), (1, None), (3, None)]  # fmt: skip
ENTRIES = {"pre": "gen_pre", "queries": "queries", "post": "gen_post", "attend": "project", "whole": "whole"}
sized = functools.partial(config_of, hidden_size=256)
# The second has a shard that starts inside a block of scales, and the third has no q_a_proj.
MODELS = {
    "v3": (sized("deepseek-v3", q_lora_rank=1536, num_attention_heads=32), False, None),
    "odd-fp8": (sized("deepseek-v3", q_lora_rank=768, num_attention_heads=10, rope_interleave=False), True, None),
    "lite": (sized("deepseek-v2-lite", hidden_size=768, num_attention_heads=8), False, torch.float8_e4m3fn),
    "glm": (sized("glm-4.7-flash", q_lora_rank=768, num_attention_heads=40), False, None),
}


@pytest.fixture(scope="module")
def package(builder):
    return untuned_package(builder, [*names.OPERATIONS, *names.FUSED])


def shape_of(config, fp8, kv_dtype, q_len=1, batch=8):
    return {
        "q_len": q_len, "batch": batch, "kv_len": 8192, "n": 576 + (config["q_lora_rank"] or 0),
        "k": config["hidden_size"], "heads": config["num_attention_heads"] // 2, "nope": config["qk_nope_head_dim"],
        "value": config["v_head_dim"], "weights": "fp8" if fp8 else "fp16", "dtype": "fp16",
        "kv_dtype": "fp8" if kv_dtype else "fp16",
    }  # fmt: skip


def kernel_for(builder, shape, step, gpu):
    space, own = space_of(STEPS[step]), step_shapes(shape)[step]
    return builder.build(space, space.offered(own, gpu)[-1], own, gpu.arch)


def folders_for(builder, shape, steps):
    return steps and {step: kernel_for(builder, shape, step, describe_gpu(0)).result().folder for step in steps}


def arranged(package, shape, folders):
    """Calls a layer of the package under a table whose one row names those kernels, or with None under no table."""
    kernels = type(package.MLALayer.kernels)(package._DISPATCHERS, {} if folders is None else one_row(shape, folders))

    def call(layer, *tensors, **options):
        layer.kernels = kernels
        try:
            return layer(*tensors, **options)
        finally:
            del layer.kernels

    return call


@pytest.mark.parametrize(("q_len", "steps"), FUSIONS, ids=str)
@pytest.mark.parametrize("model", MODELS)
def test_a_graph_of_the_fused_layer_gives_the_same_outputs_and_cache(
    builder, package, model, q_len, steps, monkeypatch
):
    if describe_gpu(0).arch != 90:
        pytest.skip("only Hopper has the fused kernels")
    config, fp8, kv_dtype = MODELS[model]
    weights, shape = checkpoint(config, device="cuda"), shape_of(config, fp8, kv_dtype, q_len)
    layer = package.MLALayer.from_state_dict(config, quantized(weights)[0] if fp8 else weights, tp=2, rank=1)
    fused, unfused = (
        functools.partial(arranged(package, shape, folders), layer, max_seqlen_q=q_len, form="absorbed")
        for folders in (folders_for(builder, shape, steps), {})
    )
    rows = 4 * q_len + 3
    plain = Server(requests_for(config, [PROMPTS, *DECODES[q_len]], device="cuda"), kv_dtype, 48)
    plain.step(layer, PROMPTS)
    hidden, cache, table, offsets, lengths = copy.deepcopy(plain).arguments((0, 0, 0, 0), after=rows)
    tensors = {"hidden": hidden, "kv_cache": cache, "block_table": table, "cu_seqlens": offsets, "seq_lens": lengths}
    launcher, launched = importlib.import_module(f"{package.__name__}.runtime.launcher").Launch, set()
    write = launcher.write
    monkeypatch.setattr(launcher, "write", lambda self, *values: (launched.add(self._name), write(self, *values)))
    fused(**tensors)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = fused(**tensors)

    assert [step for step, entry in ENTRIES.items() if entry in launched] == (steps or ["pre", "post"])
    for counts in DECODES[q_len]:
        arguments = plain.arguments(counts, before=1, after=rows - 1 - sum(counts))
        for captured, new in ((hidden, arguments[0]), (offsets, arguments[3]), (lengths, arguments[4])):
            captured.copy_(new)
        graph.replay()
        expected = unfused(*arguments)
        real = expected.any(1)
        assert int(real.sum()) == sum(counts) and not out[~real].any()
        assert not real.any() or error(out[real], expected[real]) < (E4M3_ERROR if fp8 or kv_dtype else FP16_ERROR)
    step, keys, wanted = torch.finfo(cache.dtype).eps, cache.float(), plain.cache.float()
    if steps == ["whole"]:  # its keys start from its own sums of QKV-A. The gate holds each value against float32.
        is_used = ~wanted.isnan().any(2)
        assert torch.equal(keys.isnan(), wanted.isnan()) and error(keys[is_used], wanted[is_used]) < step
    else:
        torch.testing.assert_close(keys, wanted, rtol=step, atol=step / 32, equal_nan=True)


def random_layer(package, shape):
    model = deployment_of(shape)
    return package.MLALayer.from_state_dict(layer_problem.config(model), layer_problem.checkpoint(model, "cuda"))


def random_inputs(shape, length):
    return layer_problem.inputs(LayerCall("", deployment_of(shape), shape["batch"], shape["q_len"], length), "cuda")


@pytest.mark.parametrize(
    ("batch", "q_len", "steps"),
    [(8, 1, ["queries", "attend"]), (8, 3, ["queries", "post"]), (8, 3, None), (1, 1, ["whole"]), (2, 4, ["whole"])],
    ids=str,
)
@pytest.mark.parametrize("fp8", [False, True])
def test_ten_thousand_runs_beside_other_reads_give_the_same_bits(builder, package, fp8, batch, q_len, steps):
    if describe_gpu(0).arch != 90:
        pytest.skip("only Hopper has the fused kernels")
    shape = shape_of(MODELS["v3"][0], fp8, fp8, q_len, batch) | {"k": 7168}
    call, layer = arranged(package, shape, folders_for(builder, shape, steps)), random_layer(package, shape)
    given = random_inputs(shape, 5600 // batch)

    def run(hidden, out):
        return call(layer, **given | {"hidden": hidden}, form="absorbed", out=out)

    require_same_bits_under_load(run, given["hidden"])


def test_a_call_follows_the_row_of_its_own_q_len_and_no_other(package, tmp_path):
    """The row names a kernel that is missing, so a call that follows it fails."""
    shape = shape_of(MODELS["lite"][0], False, None) | {"q_len": 3}
    layer, arrangement = random_layer(package, shape), arranged(package, shape, {"o": tmp_path / "missing"})

    def call(q_len):
        return arrangement(layer, **random_inputs(shape | {"q_len": q_len}, 100), form="absorbed")

    assert [len(call(q_len)) for q_len in (1, 2, 4)] == [8, 16, 32]
    with pytest.raises(FileNotFoundError, match="missing"):
        call(3)
