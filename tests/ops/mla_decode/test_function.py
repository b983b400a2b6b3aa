"""The public function on CPU tensors: its own errors, and empty sizes."""

import pytest
import torch

from autotune.runtime.ops.mla_decode import OP
from tests.ops.mla_decode.known import counting
from tests.tensors import zeros


def small():
    return counting([70, 3], OP.forms[0], "cpu", heads=4, q_len=3)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": (zeros(2, 3, 4, 512), None)}, TypeError, r"not \(Tensor, NoneType\)"),
        ({"q": zeros(2, 3, 4, 512)}, ValueError, r"q must be \[batch, q_len, heads, 576\]"),
        ({"q": (zeros(2, 3, 4, 64), zeros(2, 3, 4, 512))}, ValueError, r"q\[0\] must be"),
        ({"block_table": zeros(2, 3, dtype=torch.int32) - 1}, ValueError, "block_table names page -1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_argument_is_named_even_after_a_good_call(mla_decode, change, error, message):
    inputs = small().inputs
    mla_decode(**inputs)
    with pytest.raises(error, match=message):
        mla_decode(**inputs | change)


@pytest.mark.parametrize("rows", [(0, 3, 4), (2, 0, 4), (2, 3, 0)], ids=str)
def test_no_rows_give_empty_results(mla_decode, rows):
    inputs = small().inputs
    cut = {name: inputs[name][: rows[0]] for name in ("block_table", "seq_lens")}
    out, lse = mla_decode(**inputs | cut | {"q": zeros(*rows, 576)})
    assert (out.shape, lse.shape) == ((*rows, 512), rows)


@pytest.mark.parametrize(
    "change", [{"max_seq_len": 0}, {"block_table": zeros(2, 0, dtype=torch.int32)}, {"kv_cache": zeros(0, 64, 576)}]
)
def test_no_room_for_a_key_gives_zero_and_minus_infinity(mla_decode, change):
    out, lse = mla_decode(
        **small().inputs | change | {"seq_lens": zeros(2, dtype=torch.int32)}, out=zeros(2, 3, 4, 512) + 1
    )
    assert not out.any() and (lse == -torch.inf).all()
