"""The layer on tensors as an engine holds them: its own output and scratch, and int64 indices."""

import pytest
import torch

from tests.layer.models import checkpoint, config_of
from tests.layer.serving import FORMS, Server, requests_for
from tests.tensors import DEVICES

CONFIG = config_of("deepseek-v3", num_attention_heads=2)
COUNTS = (9, 1, 3)


@pytest.fixture(params=DEVICES)
def call(request, kernels):
    """A layer, and the tensors of one call of it."""
    layer = kernels.MLALayer.from_state_dict(CONFIG, checkpoint(CONFIG, device=request.param))
    return layer, *Server(requests_for(CONFIG, [COUNTS], device=request.param)).arguments(COUNTS, after=2)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("target", ["apart", "columns", "hidden"])
def test_out_gets_the_output(call, form, target):
    layer, hidden, *others = call
    expected = layer(hidden, *others, max_seqlen_q=9, **FORMS[form])
    wide = hidden.new_full((len(hidden), 3, hidden.shape[1]), 7)
    out = {"apart": torch.full_like(hidden, torch.nan), "columns": wide[:, 1], "hidden": hidden}[target]
    assert layer(hidden, *others, max_seqlen_q=9, **FORMS[form], out=out) is out
    assert torch.equal(out, expected) and (wide[:, ::2] == 7).all()


def test_a_compiled_call_writes_to_out(call):
    layer, hidden, *others = call
    out = torch.full_like(hidden, torch.nan)
    torch.compile(layer, fullgraph=True, backend="aot_eager")(hidden, *others, max_seqlen_q=9, out=out)
    assert torch.equal(out, layer(hidden, *others, max_seqlen_q=9))


def test_a_wrong_out_is_refused_before_the_cache_is_written(call):
    layer, hidden, cache, *others = call
    inside = cache[0].view(-1)[: hidden.numel()].view_as(hidden)
    for out, fault, message in [
        (hidden[1:].clone(), ValueError, "out must be"),
        (hidden.float(), TypeError, "out must be torch.float16"),
        (inside, ValueError, "out shares memory with kv_cache"),
        (layer.o.view(-1)[: hidden.numel()].view_as(hidden), ValueError, "out shares memory with o"),
    ]:
        with pytest.raises(fault, match=message):
            layer(hidden, cache, *others, max_seqlen_q=9, out=out)
    assert cache.isnan().all()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_call_works_in_a_scratch_that_it_fits(call, form, is_compiled):
    """The indices are int64, so that torch works there too."""
    layer, hidden, cache, table, *others = call
    expected = layer(hidden, cache, table, *others, max_seqlen_q=9, **FORMS[form])
    run = torch.compile(layer, fullgraph=True, backend="aot_eager") if is_compiled else layer
    for size, is_used in ((1 << 26, True), (64, False)):
        around = torch.full((16 + size + 16,), 255, dtype=torch.uint8, device=hidden.device)
        found = run(hidden, cache, table.long(), *others, max_seqlen_q=9, **FORMS[form], scratch=around[16:-16])
        assert torch.equal(found, expected) and bool((around != 255).any()) == is_used
        assert (around[:16] == 255).all() and (around[-16:] == 255).all()


@pytest.mark.gpu
def test_a_call_with_out_and_scratch_allocates_nothing(kernels):
    layer = kernels.MLALayer.from_state_dict(CONFIG, checkpoint(CONFIG, device="cuda"))
    hidden, *others = Server(requests_for(CONFIG, [COUNTS], device="cuda")).arguments(COUNTS)
    size = layer.scratch_bytes(tokens=len(hidden), batch=len(COUNTS), max_seq_len=16, page_size=16)
    given = dict(max_seqlen_q=9, out=torch.empty_like(hidden), scratch=hidden.new_empty(size, dtype=torch.uint8))
    layer(hidden, *others, **given)  # cuBLAS gets its workspace
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    layer(hidden, *others, **given)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before


def test_a_wrong_scratch_is_refused_before_the_cache_is_written(call):
    layer, hidden, cache, *others = call
    room = hidden.new_empty(4096, dtype=torch.uint8)
    for scratch, fault, message in [
        (room.half(), TypeError, "scratch must be torch.uint8"),
        *((one, ValueError, "one contiguous row") for one in (room[::2], room[8:-8], room[:-8], room.view(64, 64))),
        (hidden.view(torch.uint8)[1], ValueError, "scratch shares memory with hidden"),
        (cache[0].view(torch.uint8)[0], ValueError, "scratch shares memory with kv_cache"),
    ]:
        with pytest.raises(fault, match=message):
            layer(hidden, cache, *others, max_seqlen_q=9, scratch=scratch)
    assert cache.isnan().all()


@pytest.mark.parametrize("wide", [(0,), (1,), (2,), (0, 1, 2)])
def test_int64_indices_give_what_int32_ones_do(call, wide):
    layer, hidden, cache, *indices = call
    ours = layer(hidden, cache, *(one.long() if i in wide else one for i, one in enumerate(indices)), max_seqlen_q=9)
    assert torch.equal(ours, layer(hidden, cache, *indices, max_seqlen_q=9))


def test_an_int64_page_is_not_cut_to_its_low_bits(kernels, call):
    layer, hidden, cache, table, *others = call
    with pytest.raises(kernels.BrokenPromiseError, match="outside kv_cache"):
        layer(hidden, cache, table.long() + 2**32, *others, max_seqlen_q=9).cpu()
        kernels.check_promises()
