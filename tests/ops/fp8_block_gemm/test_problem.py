"""What the gate tells apart, and what the peer is given."""

import sys
from types import SimpleNamespace

import pytest
import torch

from autotune.bench.peers import peers_for
from autotune.bench.rivals import error_of
from autotune.measure import gate
from tests.covering import space_of
from tests.ops.fp8_block_gemm.cases import OP, PROBLEM

FORMS = space_of(OP).op.forms
SHAPE = {"m": 5, "n": 144, "k": 7184}


def timed(shape, device="cpu"):
    return PROBLEM.inputs(shape, device) | PROBLEM.outputs(shape, device)


def with_scale(given, place, value):
    scales = given["weight_scale"].clone()
    scales[place] = value
    return given | {"weight_scale": scales}


FAULTS = {
    "the partial block of K is dropped": lambda given: with_scale(given, (..., -1), 0),
    "the partial block of N has its neighbour's scales": lambda given: with_scale(given, 1, given["weight_scale"][0]),
    "one block counts twice": lambda given: with_scale(given, (0, 9), 2 * given["weight_scale"][0, 9]),
    "x's scales are rounded up unasked": lambda given: given | {"ue8m0": True},
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_gate_catches(kernels, fault):
    torch.manual_seed(0)
    with pytest.raises(gate.Wrong, match="values are wrong"):
        gate.verify(PROBLEM, lambda **given: kernels.fp8_block_gemm(**FAULTS[fault](given)), SHAPE | FORMS[0], "cpu")


@pytest.fixture
def library(kernels, monkeypatch):
    """It stands in for both DeepGEMM and sglang-kernel."""

    def multiply(x, weight, out, compiled_dims):
        assert x[1].T.is_contiguous()
        kernels.fp8_block_gemm(x[0], *weight, x_scale=x[1], out=out)

    def quantize(x, codes, scales, *_):
        for target, made in zip((codes, scales), kernels.quantize_fp8(x), strict=True):
            target.copy_(made)

    both = SimpleNamespace(set_pdl=bool, fp8_gemm_nt=multiply, sgl_per_token_group_quant_8bit=quantize)
    both.get_mn_major_tma_aligned_tensor = lambda scales: scales.T.contiguous().T
    for name in ("deep_gemm", "sgl_kernel"):
        monkeypatch.setitem(sys.modules, name, both)
    return both


@pytest.mark.parametrize("form", FORMS[::2])
def test_one_peer_takes_each_form_and_quantises_a_16_bit_x_within_its_time(kernels, library, form):
    given = timed(SHAPE | form | {"k": 256})
    [call] = filter(None, (peer.prepare(**given) for peer in peers_for(OP)))
    del library.get_mn_major_tma_aligned_tensor
    if form["x_dtype"] != "fp8":
        given["x"].neg_()

    assert call() is not given["out"] and torch.equal(call(), kernels.fp8_block_gemm(**given))


@pytest.mark.parametrize("change", [FORMS[1], FORMS[3], {"n": 140}, {"k": 200}], ids=str)
def test_deep_gemm_declines_fp16_and_rows_that_are_not_aligned(library, change):
    given = timed(SHAPE | FORMS[0] | {"k": 256} | change)
    assert [peer.prepare(**given) for peer in peers_for(OP)] == [None, None]


@pytest.mark.gpu
@pytest.mark.parametrize(("form", "peer"), [*zip(FORMS[::2], peers_for(OP)[::-1], strict=True)])
def test_an_installed_peer_computes_what_we_do(form, peer):
    if reason := peer.missing():
        pytest.skip(f"{peer.name}: {reason}")
    given = timed({"m": 16, "n": 2112, "k": 7168} | form, "cuda")
    assert error_of(peer.prepare(**given)(), PROBLEM.expected(given)["out"]) < 0.01
