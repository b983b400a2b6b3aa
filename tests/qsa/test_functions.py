"""The public functions on CPU tensors: bad arguments, torch.compile and scratch."""

import numpy as np
import pytest
import torch

from autotune.codegen.functions import function_of
from autotune.runtime.function import scratch_bytes
from autotune.runtime.selection import UntunedWarning
from autotune.tables.catalog import Listing
from tests.cache.cases import ints
from tests.covering import space_of
from tests.plans import Recorder, dispatcher_for
from tests.qsa.state import State

OPS = ("qsa_compress", "qsa_scores", "qsa_select")


def bf16(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


def right_arguments(op):
    shared = {"block_keys": bf16(2, 5, 16), "cu_seqlens": ints("cpu", 0, 1, 3), "seq_lens": ints("cpu", 4, 9)}
    own = {"raw_k": bf16(3, 16), "recent_keys": bf16(2, 3, 16)} if op == "qsa_compress" else {"q": bf16(3, 2, 16)}
    return shared | own | {"norm_weight": bf16(16), "cos": torch.ones(20, 4), "sin": torch.zeros(20, 4)}


SHARED = [
    ({"cos": None}, TypeError, "cos must be a torch.Tensor"),
    ({"block_keys": torch.zeros(2, 5, 16)}, TypeError, "block_keys must be torch.bfloat16"),
    ({"block_keys": bf16(2, 5, 8)}, ValueError, r"block_keys must be \[batch, blocks, 16\]"),
    ({"block_keys": bf16(16)}, ValueError, "block_keys must have 3 dimensions"),
    ({"cu_seqlens": ints("cpu", 0, 3)}, ValueError, r"cu_seqlens must be \[3\]"),
    ({"cu_seqlens": ints("cpu", 0, 3, 2)}, ValueError, "got cu_seqlens that fall"),
    ({"seq_lens": torch.tensor([4, 9])}, TypeError, "seq_lens must be torch.int32"),
    ({"norm_weight": bf16(16).half()}, TypeError, "norm_weight must be torch.bfloat16 or torch.float32"),
    ({"norm_weight": bf16(16).to("meta")}, ValueError, "norm_weight must be on the CPU or a CUDA device"),
    ({"cos": bf16(20, 4)}, TypeError, "cos must be torch.float32"),
    ({"cos": torch.ones(3, 20, 4)}, ValueError, r"cos must be \[2, positions, pairs\]"),
    ({"sin": torch.ones(19, 4)}, ValueError, r"sin must be \[20, 4\]"),
    ({"sin": torch.ones(4, 20).T}, ValueError, "the last dimension of sin must be contiguous"),
    ({"cos": torch.ones(20, 16), "sin": torch.ones(20, 16)}, ValueError, "cos has 16 angles a position"),
    ({"ratio": 0}, ValueError, "ratio must be from 1"),
    ({"ratio": 4.0}, TypeError, "ratio must be an int"),
    ({"eps": -1e-6}, ValueError, "eps must be finite and not negative"),
    ({"eps": None}, TypeError, "eps must be a float"),
]
KEYS, COUNTS = bf16(2, 5, 16), ints("cpu", 0, 1, 3)
OWN = [
    ("qsa_compress", {"raw_k": torch.zeros(3, 16)}, TypeError, "raw_k must be torch.bfloat16 or torch.float16"),
    ("qsa_compress", {"raw_k": bf16(3, 512)}, ValueError, "head_dim must be from 1 to 256, but it is 512 in raw_k"),
    ("qsa_compress", {"recent_keys": bf16(2, 2, 16)}, ValueError, "recent_keys holds 2 keys .* Give it 3 slots"),
    ("qsa_compress", {"recent_keys": bf16(3, 16).expand(2, 3, 16)}, ValueError, "the rows of recent_keys overlap"),
    ("qsa_compress", {"block_keys": KEYS, "recent_keys": KEYS[:, :3]}, ValueError, "recent_keys shares memory with"),
    ("qsa_scores", {"out": torch.zeros(3, 4)}, ValueError, r"out must be \[3, 5\]"),
    ("qsa_scores", {"ends": COUNTS, "lengths": COUNTS}, ValueError, "lengths shares memory with ends"),
    ("qsa_select", {"q": bf16(3, 32)}, ValueError, "q must have 3 dimensions"),
    ("qsa_select", {"q": bf16(3, 0, 16)}, ValueError, "heads must be at least 1, but it is 0 in q"),
    ("qsa_select", {"budget": 10}, ValueError, "budget must be a multiple of ratio"),
    ("qsa_select", {"max_seq_len": -1}, ValueError, "max_seq_len must not be negative"),
    ("qsa_select", {"out": torch.zeros(3, 2048).int()}, ValueError, r"out must be \[3, 2051\]"),
]


@pytest.mark.parametrize(("op", "changes", "error", "message"), [(op, *one) for op in OPS for one in SHARED] + OWN)
def test_a_wrong_argument_is_named_even_after_a_right_call(kernels, op, changes, error, message):
    getattr(kernels, op)(**right_arguments(op))
    with pytest.raises(error, match=message):
        getattr(kernels, op)(**right_arguments(op) | changes)


@pytest.mark.parametrize(("dtype", "other"), [(torch.float16, torch.bfloat16), (torch.bfloat16, torch.float16)])
def test_autocast_to_the_other_dtype_changes_nothing(kernels, dtype, other):
    state, q = State("cpu", dtype, 1, 8), torch.randn(1, 4, 128).to(dtype)
    with torch.autocast("cpu", other):
        for count in (6, 15):
            raw, state.lengths = state.history[0, state.lengths[0] :][:count], [state.lengths[0] + count]
            kernels.qsa_compress(raw, state.block_keys, state.ring, *state.packing([count]), **state.options)
        [row] = kernels.qsa_select(q, state.block_keys, *state.packing([1]), **state.options, budget=8).tolist()

    state.require_right_blocks()
    state.require_right_row(row, q[0], 0, 20, 8)


def test_eps_may_be_a_numpy_scalar(kernels):
    state = State("cpu", torch.bfloat16, 1, 8)
    state.options["eps"] = np.float32(1e-6)
    state.feed(kernels, [9])
    state.require_right_blocks()


def test_one_compiled_graph_serves_every_number_of_tokens(kernels):
    def step(raw, q, block_keys, ring, packing, options):
        kernels.qsa_compress(raw, block_keys, ring, *packing, **options)
        ends = kernels.qsa_scores(q, block_keys, *packing, **options, max_seq_len=30)[1]
        return kernels.qsa_select(q, block_keys, *packing, **options, budget=8), ends

    compiled, state = torch.compile(step, fullgraph=True, backend="aot_eager"), State("cpu", torch.bfloat16, 1, 8)
    state.block_keys, state.ring = state.block_keys.clone(), state.ring.clone()
    state.options["norm_weight"].requires_grad_()
    for count, stance in [(9, "default"), (5, "default"), (7, "fail_on_recompile")]:
        past, q = state.lengths[0], torch.randn(count, 4, 128).bfloat16()
        raw, state.lengths = state.history[0, past : past + count].clone(), [past + count]
        with torch.compiler.set_stance(stance):
            rows, ends = compiled(raw, q, state.block_keys, state.ring, state.packing([count]), state.options)
        assert ends.tolist() == [(position + 1) // 4 for position in range(past, past + count)]
        for i, row in enumerate(rows.tolist()):
            state.require_right_row(row, q[i], 0, past + i, 8)
    state.require_right_blocks()


def test_scratch_bytes_covers_what_a_call_allocates(tmp_path):
    ops, card, state = ("qsa_select", "qsa_scores", "topk_indices"), Recorder(), State("cpu", torch.bfloat16, 1, 100)
    dispatchers = {op: dispatcher_for(Listing(space_of(op), {}, [90]), tmp_path) for op in ops}
    select = function_of("qsa_select", dispatchers, lambda _: card)

    with pytest.warns(UntunedWarning):
        select(bf16(37, 4, 128), state.block_keys, *state.packing([37]), **state.options, budget=40)

    shape = {"tokens": 37, "kv_len": 400, "budget": 40, "dtype": torch.bfloat16}
    assert 37 * 100 * 4 < sum(card.allocations) <= scratch_bytes(dispatchers, "qsa_select", shape)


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
