"""MLALayer.scratch_bytes against what a server's calls take on an H100, by the shipped tables. No kernel runs."""

import random

import pytest
import torch

from autotune.runtime.layer import OPERATIONS, SPARSE_FUSED, SPARSE_OPERATIONS
from autotune.runtime.layer.kernels import Kernels
from tests.layer.models import checkpoint, config_of, quantized
from tests.layer.recorded import Unbacked, shipped_dispatchers
from tests.tensors import unbacked

LIMITS = dict(tokens=8192, batch=256, max_seq_len=131072, decode_seqlen_q=4)


@pytest.fixture(scope="module")
def dispatchers(tmp_path_factory):
    return shipped_dispatchers((*OPERATIONS, *SPARSE_OPERATIONS, *SPARSE_FUSED), tmp_path_factory)


def steps(count):
    """Decodes beside some chunks, most of which use up the step's tokens. Each with an engine's bounds."""
    draw = random.Random(0)
    yield [32] * 256, dict(max_seq_len=4096, decode_seqlen_q=0, max_prefill_total=256 * 4096)  # one cached prefix
    yield [1] * 224 + [249] * 32, dict(max_seq_len=131072, max_prefill_total=32 * 2048, max_prefill_len=2048)
    yield [1] * 128 + [8064], dict(max_seq_len=131072, max_prefill_total=131072)  # two whole chunks
    for hits, new in [(255, 31), (60, 128)]:  # in a prefix cache, beside a long chunk
        split = dict(decode_seqlen_q=new, max_prefill_total=131072)
        yield [new] * hits + [LIMITS["tokens"] - new * hits], dict(max_seq_len=131072, **split)
    yield [10, 54] * 128, dict(max_seq_len=131072, decode_seqlen_q=0, max_prefill_total=256 * 131072)
    for _ in range(count):
        decodes = [draw.choice([1, 4])] * draw.choice([0, 1, 30, 190])
        room, pieces = LIMITS["tokens"] - sum(decodes), draw.choice([0, 1, 1, 3, 64] if decodes else [1, 3, 64])
        chunks = [draw.choice([room // pieces] * 2 + [draw.randint(5, room // pieces)]) for _ in range(pieces)]
        lengths = [count + draw.choice([0, 3000, 100000 // pieces]) for count in chunks]
        bounds = dict(max_seq_len=max(*lengths, 1, draw.choice([4096, LIMITS["max_seq_len"]]) * bool(decodes)))
        split = dict(decode_seqlen_q=max(decodes, default=0), max_prefill_total=sum(lengths))
        split["max_prefill_len"] = max(lengths, default=0)
        yield (
            decodes + chunks,
            bounds | draw.choice([split, split, {"max_total_len": sum(lengths) + 4096 * len(decodes)}]),
        )


@pytest.mark.parametrize(
    ("model", "heads", "is_fp8", "chunk_size"),
    [
        ("deepseek-v3", 16, False, None), ("deepseek-v3", 16, True, None), ("deepseek-v3", 16, True, 32768),
        ("deepseek-v3", 128, True, None), ("glm-4.7-flash", 20, False, None), ("glm-5", 8, True, None),
    ],
)  # fmt: skip
def test_no_step_takes_more_and_the_largest_takes_most_of_it(kernels, dispatchers, model, heads, is_fp8, chunk_size):
    config, card = config_of(model, num_attention_heads=heads, hidden_size=256), Unbacked()
    weights = checkpoint(config, torch.bfloat16)
    layer = kernels.MLALayer.from_state_dict(config, quantized(weights)[0] if is_fp8 else weights)
    layer.kernels = Kernels(dispatchers, {}, lambda device: card)
    kv_dtype = torch.uint8 if is_fp8 else torch.bfloat16
    stated = layer.scratch_bytes(**LIMITS, kv_dtype=kv_dtype, chunk_size=chunk_size)
    assert not card.launches and not card.allocations

    cache = torch.empty(8, 64, 656 if layer.sparse else 576, dtype=kv_dtype)
    for counts, bounds in steps(100):
        hidden = unbacked(sum(counts) * 512).view(torch.bfloat16).view(-1, 256)
        indices = (torch.empty(size, dtype=torch.int32) for size in ((len(counts), 2048), len(counts) + 1, len(counts)))
        if layer.sparse:
            selection = unbacked(sum(counts) * 4 * 2048).view(torch.int32).view(-1, 2048)
            bounds |= dict(index_cache=torch.empty(8, 64, 132, dtype=torch.uint8), selection=selection)
        layer(hidden, cache, *indices, max_seqlen_q=max(counts), chunk_size=chunk_size, **bounds)
    assert 0.75 * stated < max(card.allocations) <= stated


def test_a_large_batch_of_padded_drafts_is_counted(kernels, dispatchers):
    config, card = config_of("deepseek-v3", num_attention_heads=64, hidden_size=256), Unbacked()
    layer = kernels.MLALayer.from_state_dict(config, checkpoint(config, torch.bfloat16))
    layer.kernels = Kernels(dispatchers, {}, lambda device: card)
    stated = layer.scratch_bytes(tokens=2048, batch=1024, max_seq_len=131072, decode_seqlen_q=8)
    hidden, cache = (torch.empty(size, dtype=torch.bfloat16) for size in ((2048, 256), (8, 64, 576)))
    indices = (torch.empty(size, dtype=torch.int32) for size in ((1024, 2048), 1025, 1024))

    layer(hidden, cache, *indices, max_seqlen_q=8, form="absorbed")

    assert 1 << 30 < max(card.allocations) <= stated


def test_a_limit_of_zero_is_refused(kernels):
    layer = kernels.MLALayer.from_state_dict(config := config_of("deepseek-v3"), checkpoint(config))
    with pytest.raises(ValueError, match="batch must be at least 1"):
        layer.scratch_bytes(tokens=8, batch=0, max_seq_len=8)


def test_a_step_with_short_decodes_fits_though_others_may_have_long_ones(kernels):
    config = config_of("deepseek-v3.2", num_attention_heads=16)
    layer, limits = kernels.MLALayer.from_state_dict(config, checkpoint(config)), dict(tokens=2048, batch=256)
    sizes = [layer.scratch_bytes(**limits, max_seq_len=4096, decode_seqlen_q=longest) for longest in (1, 9)]
    assert sizes[1] == pytest.approx(sizes[0], rel=0.02)
