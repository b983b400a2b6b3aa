"""mla_decode with packed queries: on the CPU, in the interpreter and on a GPU."""

import pytest
import torch

from tests.interpreter import run_case
from tests.ops.mla_decode.ragged import CASES, assert_right, outputs, ragged, unreached_in_the_interpreter
from tests.packages import untuned_package
from tests.tensors import DEVICES, ints, on


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("case", CASES)
def test_in_a_package(every_operation, case, dtype, device):
    case(every_operation, device, dtype)


@pytest.mark.parametrize("case", CASES)
def test_in_the_interpreter(process, tmp_path, case):
    process.call(120, run_case, case, tmp_path)


def test_offsets_beyond_32_bits_are_reached_in_the_interpreter(process, tmp_path):
    assert process.call(120, unreached_in_the_interpreter, tmp_path) == []


def test_a_package_of_mla_decode_alone_takes_them_eagerly_and_compiled(builder):
    kernels, given = untuned_package(builder, ["mla_decode"]), ragged(torch.float16)
    torch.compiler.reset()
    for function in (kernels.mla_decode, torch.compile(kernels.mla_decode, fullgraph=True, backend="aot_eager")):
        assert_right(function(**given, **outputs(given["q"])), given)


def test_groups_attend_a_piece_at_a_time(every_operation, monkeypatch):
    monkeypatch.setattr(every_operation.runtime.ops.decode_groups, "PIECE_BYTES", 3 * 64 * 2200)
    given = ragged(torch.float16, heads=16)
    assert every_operation.scratch_bytes("mla_decode_ragged", heads=16, tokens=9000, batch=6, kv_len=70) < 4 << 20
    assert_right(every_operation.mla_decode(**given, **outputs(given["q"])), given)


@pytest.mark.parametrize("device", DEVICES)
def test_an_invariant_token_has_the_bits_of_a_decode_step(mla_decode, device):
    given = on(device, ragged(torch.bfloat16, counts=(1, 7), lengths=(70, 300))) | {"batch_invariant": True}
    found = mla_decode(**given)
    step = dict(
        q=given["q"][3:10, None], block_table=given["block_table"][[1] * 7], seq_lens=ints(device, *range(294, 301))
    )
    for ours, theirs in zip(found, mla_decode(**given | step | {"cu_seqlens_q": None}), strict=True):
        assert torch.equal(ours[3:10], theirs[:, 0])


@pytest.mark.parametrize("device", DEVICES)
def test_no_room_for_a_key_gives_zero_and_minus_infinity(mla_decode, device):
    given = on(device, ragged(torch.float16))
    out, lse = mla_decode(**given | {"seq_lens": 0 * given["seq_lens"]}, max_seq_len=0)
    assert not out[2:-2].any() and lse[2:-2].isneginf().all()
