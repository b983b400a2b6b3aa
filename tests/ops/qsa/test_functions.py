"""The public functions on CPU tensors: their own errors."""

import numpy as np
import pytest
import torch

from tests.ops.qsa.state import State
from tests.tensors import ints, zeros

OPS = ("qsa_compress", "qsa_scores", "qsa_select")


def right_arguments(op):
    shared = {"block_keys": zeros(2, 5, 16), "cu_seqlens": ints("cpu", 0, 1, 3), "seq_lens": ints("cpu", 4, 9)}
    own = {"raw_k": zeros(3, 16), "recent_keys": zeros(2, 3, 16)} if op == "qsa_compress" else {"q": zeros(3, 2, 16)}
    return shared | own | {"norm_weight": zeros(16), "cos": torch.ones(20, 4), "sin": torch.zeros(20, 4)}


SHARED = [
    ({"cu_seqlens": ints("cpu", 0, 3, 2)}, ValueError, "got cu_seqlens that fall"),
    ({"norm_weight": zeros(16).half()}, TypeError, "norm_weight must be torch.bfloat16 or torch.float32"),
    ({"cos": torch.ones(20, 16), "sin": torch.ones(20, 16)}, ValueError, "cos has 16 angles a position"),
    ({"ratio": 0}, ValueError, "ratio must be from 1"),
]
OWN = [
    ("qsa_compress", {"raw_k": zeros(3, 512)}, ValueError, "head_dim must be from 1 to 256, but it is 512 in raw_k"),
    ("qsa_compress", {"recent_keys": zeros(2, 2, 16)}, ValueError, "recent_keys holds 2 keys .* Give it 3 slots"),
    ("qsa_select", {"q": zeros(3, 0, 16)}, ValueError, "heads must be at least 1, but it is 0 in q"),
    ("qsa_select", {"budget": 10}, ValueError, "budget must be a multiple of ratio"),
]


@pytest.mark.parametrize(("op", "changes", "error", "message"), [(op, *one) for op in OPS for one in SHARED] + OWN)
def test_a_wrong_argument_is_named_even_after_a_right_call(kernels, op, changes, error, message):
    getattr(kernels, op)(**right_arguments(op))
    with pytest.raises(error, match=message):
        getattr(kernels, op)(**right_arguments(op) | changes)


def test_eps_may_be_a_numpy_scalar(kernels):
    state = State("cpu", torch.bfloat16, 1, 8)
    state.options["eps"] = np.float32(1e-6)
    state.feed(kernels, [9])
    state.require_right_blocks()


@pytest.mark.parametrize(
    ("shape", "error", "message"),
    [
        ({"tokens": 1}, TypeError, "lacks kv_len"),
        ({"tokens": 1, "kv_len": 8, "ratio": 0}, ValueError, "ratio must be from 1"),
        ({"tokens": 1, "kv_len": 8, "dtype": "fp8"}, ValueError, "dtype must be"),
    ],
)
def test_scratch_bytes_names_a_wrong_size(kernels, shape, error, message):
    with pytest.raises(error, match=message):
        kernels.scratch_bytes("qsa_select", **shape)
