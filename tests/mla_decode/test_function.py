"""The public function on CPU tensors: its errors, empty sizes and torch.compile."""

import pytest
import torch

from autotune.runtime.ops.mla_decode import OP
from tests.mla_decode.known import counting
from tests.plans import call_of

BF16, FP8 = {"dtype": "bf16", "kv_dtype": "bf16"}, {"dtype": "bf16", "kv_dtype": "fp8"}
BYTES = torch.zeros(5, 64, 576, dtype=torch.uint8)


def zeros(*shape, dtype=torch.bfloat16, device="cpu"):
    return torch.zeros(shape, dtype=dtype, device=device)


def small(form=BF16):
    return counting([70, 3], form, "cpu", heads=4, q_len=3)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": None}, TypeError, "q must be a torch.Tensor, or a pair"),
        ({"q": (zeros(2, 3, 4, 512), None)}, TypeError, r"not \(Tensor, NoneType\)"),
        ({"q": zeros(2, 3, 4, 576).float()}, TypeError, "q must be torch.bfloat16 or"),
        ({"q": zeros(6, 4, 576)}, ValueError, "q must have 4 dimensions"),
        ({"q": zeros(2, 3, 4, 512)}, ValueError, r"q must be \[batch, q_len, heads, 576\]"),
        ({"q": zeros(2, 3, 4, 1152)[..., ::2]}, ValueError, "last dimension of q must be contiguous"),
        ({"q": (zeros(2, 3, 4, 64), zeros(2, 3, 4, 512))}, ValueError, r"q\[0\] must be"),
        ({"q": (zeros(2, 3, 4, 512), zeros(2, 3, 1, 64))}, ValueError, r"q\[1\] must be \[2, 3, 4, 64\]"),
        ({"kv_cache": [1]}, TypeError, "kv_cache must be a torch.Tensor"),
        ({"kv_cache": zeros(5, 64, 576).half()}, TypeError, "kv_cache must be torch.bfloat16 or"),
        ({"kv_cache": zeros(5, 64, 512)}, ValueError, r"kv_cache must be \[pages, page_size, 576\]"),
        ({"kv_cache": zeros(5, 64, 576, device="meta")}, ValueError, "kv_cache must be on the CPU or"),
        ({"block_table": zeros(2, 3, dtype=torch.int64)}, TypeError, "block_table must be torch.int32"),
        ({"block_table": zeros(1, 3, dtype=torch.int32)}, ValueError, r"block_table must be \[2, max_pages\]"),
        ({"block_table": zeros(2, 3, dtype=torch.int32) - 1}, ValueError, "block_table names page -1"),
        ({"seq_lens": zeros(3, dtype=torch.int32)}, ValueError, r"seq_lens must be \[2\]"),
        ({"softmax_scale": None}, TypeError, "softmax_scale must be a float"),
        *(({"softmax_scale": bad}, ValueError, "softmax_scale must be positive") for bad in (0, -1.0, torch.nan, 1e39)),
        ({"kv_scale": 1.0}, ValueError, "kv_scale is only for 8-bit codes"),
        ({"kv_cache": BYTES}, ValueError, "needs kv_scale"),
        ({"kv_cache": BYTES, "kv_scale": 0.0}, ValueError, "kv_scale must be positive"),
        ({"kv_cache": BYTES, "kv_scale": torch.ones(2)}, ValueError, "kv_scale must hold one number"),
        ({"kv_cache": BYTES, "kv_scale": zeros(1)}, TypeError, "kv_scale must be torch.float32"),
        ({"max_seq_len": -1}, ValueError, "max_seq_len must not be negative"),
        ({"max_seq_len": 8.0}, TypeError, "max_seq_len must be an int"),
        ({"out": 3}, TypeError, "out must be a torch.Tensor"),
        ({"out": zeros(2, 3, 4, 576)}, ValueError, r"out must be \[2, 3, 4, 512\]"),
        ({"out": zeros(1, 3, 4, 512).expand(2, -1, -1, -1)}, ValueError, "rows of out overlap"),
        ({"lse": zeros(2, 3, 4)}, TypeError, "lse must be torch.float32"),
        ({"lse": torch.zeros(2, 4, 3)}, ValueError, r"lse must be \[2, 3, 4\]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_argument_is_named_even_after_a_good_call(mla_decode, change, error, message):
    inputs = small().inputs
    mla_decode(**inputs)
    with pytest.raises(error, match=message):
        mla_decode(**inputs | change)


def test_an_output_may_not_share_memory_with_the_query_or_the_other_output(mla_decode):
    case, out = small(), zeros(2, 3, 4, 576)[..., :512]
    case.check(*mla_decode(**case.inputs, out=out))
    with pytest.raises(ValueError, match="out shares memory with q"):
        mla_decode(**case.inputs, out=case.inputs["q"][..., :512])
    with pytest.raises(ValueError, match="lse shares memory with out"):
        mla_decode(**case.inputs, out=out, lse=out.view(torch.float32)[..., 0])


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


def test_no_gradient_is_recorded_and_autocast_changes_nothing(mla_decode):
    case = small()
    case.inputs["q"].requires_grad_()
    with torch.autocast("cpu"):
        out, lse = mla_decode(**case.inputs)
    case.check(out, lse)
    assert not out.requires_grad


@pytest.mark.parametrize("kv_scale", [None, 0.5, torch.tensor(0.5)], ids=["16-bit", "host scale", "device scale"])
def test_it_compiles_as_one_graph_for_any_batch(mla_decode, kv_scale):
    def layer(q, lse, **inputs):
        return mla_decode((q[..., :512], q[..., 512:]), lse=lse, max_seq_len=100, **inputs)[0] + 0

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for lengths in ([70, 3], [1, 90, 5]):
        case = counting(lengths, BF16 if kv_scale is None else FP8, "cpu", heads=4, q_len=3)
        lse = torch.zeros_like(case.lse)
        case.check(compiled(lse=lse, **case.inputs | {"kv_scale": kv_scale}), lse)


def test_the_dense_call_is_that_of_contiguous_tensors():
    q, table = zeros(1, 3, 4, 576), zeros(1, 5, dtype=torch.int32)
    given = {"seq_lens": table[0, :1], "softmax_scale": 1.0, "kv_scale": 1.0, "max_seq_len": 300}
    call = call_of(OP.name, q=q, kv_cache=BYTES, block_table=table, **given)
    assert call == OP.dense_call(heads=4, q_len=3, batch=1, kv_len=300, kv_dtype="fp8")
