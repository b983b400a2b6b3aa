"""The projections of docs/engine-calls.md, against the products that the engines compute."""

import pytest
import torch

from autotune.ops.problem import problem
from tests.engines.snippets import H, laid
from tests.tensors import require_right, whole_numbers

T = 5


def test_qkv_a(run):
    hidden, weight_t = whole_numbers(T, 7168), whole_numbers(2112, 7168).T
    qkv = run("QKV-A", hidden=hidden, weight_t=weight_t)["qkv"]
    assert torch.equal(qkv, (hidden.float() @ weight_t.float()).bfloat16())


def test_qkv_a_in_fp8(run):
    gemm = problem("fp8_block_gemm")
    given = gemm.inputs({"m": T, "n": 2112, "k": 7168, "dtype": "bf16", "x_dtype": "bf16"}, "cpu")
    names = run("QKV-A in fp8", hidden=given["x"], weight_t=given["weight"].T, weight_scale=given["weight_scale"])
    require_right({"out": names["qkv"]}, gemm.expected(given))


@pytest.mark.parametrize("joined", [False, True])
@pytest.mark.parametrize(
    ("weight_strides", "out_strides"),
    [
        pytest.param((256 * 512, 512, 1), (512, 512 * H, 1), id="vllm"),
        pytest.param((256, 1, 256 * H), (512, 512 * H, 1), id="vllm-quantised"),
        pytest.param((128 * 512, 1, 128), (512 * T, 512, 1), id="sglang"),
    ],
)
def test_absorbing_the_query(run, weight_strides, out_strides, joined):
    q_nope, w_uk = laid(whole_numbers(H, T, 128), 192, 192 * H, 1), laid(whole_numbers(H, 128, 512), *weight_strides)
    out = laid(whole_numbers(H, T, 512), *((576, 576 * H, 1) if joined else out_strides))
    out = run("Absorbing the query", q_nope=q_nope, w_uk=w_uk, out=out)["out"]
    assert torch.equal(out, torch.bmm(q_nope.float(), w_uk.float()).bfloat16())


@pytest.mark.parametrize(
    "strides",
    [(256 * 512, 1, 512), (256, 256 * H, 1), (128 * 512, 1, 512)],
    ids=["vllm", "vllm-quantised", "sglang"],
)
def test_projecting_the_values(run, strides):
    attn, w_uv = laid(whole_numbers(H, T, 512), 512, 512 * H, 1), laid(whole_numbers(H, 512, 128), *strides)
    out = run("Projecting the values", attn=attn, w_uv=w_uv, out=laid(whole_numbers(H, T, 128), 128, 128 * H, 1))["out"]
    assert torch.equal(out, torch.bmm(attn.float(), w_uv.float()).bfloat16())
