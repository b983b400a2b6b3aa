"""Which calls each peer's adapter takes. On a GPU, the installed peers."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from autotune.bench.peers import mla_prefill as adapters
from autotune.bench.peers import peers_for
from autotune.bench.rivals import error_of
from tests.covering import space_of
from tests.ops.mla_prefill.cases import PROBLEM


def timed(device="cpu", **sizes):
    shape = space_of("mla_prefill").op.checked_shape({"heads": 2, "batch": 1, "q_len": 9} | sizes, "test")
    return PROBLEM.timing_inputs(shape, device, 0)


@pytest.mark.parametrize(
    ("sizes", "taking"),
    [
        ({}, "flash_attention_packed flash_attention flashinfer cudnn"),
        ({"batch": 3}, "flash_attention_packed flash_attention cudnn"),
        ({"kv_len": 20}, "flash_attention_packed flash_attention flashinfer"),
        ({"batch": 3, "tokens": 15}, "flash_attention_packed"),
        ({"kv_dtype": "fp8"}, ""),
    ],
)
def test_a_peer_declines_what_it_would_compute_differently(sizes, taking):
    library = SimpleNamespace(flash_attn_varlen_func=print)
    names = ("flash_attention_packed", "flash_attention", "flashinfer", "cudnn")
    assert [name for name in names if getattr(adapters, name)(library, **timed(**sizes))] == taking.split()


def test_torch_gets_the_heads_where_it_expects_them():
    library, inputs = (
        SimpleNamespace(sdpa_kernel=contextlib.nullcontext, SDPBackend=torch.nn.attention.SDPBackend),
        timed(batch=3),
    )
    assert error_of(adapters.cudnn(library, **inputs)(), PROBLEM.expected(inputs)["out"]) < 0.01


@pytest.mark.gpu
@pytest.mark.parametrize("peer", peers_for("mla_prefill"), ids=lambda peer: peer.name)
def test_an_installed_peer_computes_what_we_do(peer):
    if reason := peer.missing():
        pytest.skip(f"{peer.name}: {reason}")
    inputs = timed("cuda", heads=16, q_len=700)
    assert error_of(peer.prepare(**inputs)(), PROBLEM.expected(inputs)["out"]) < 0.01
