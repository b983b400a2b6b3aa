"""Calls on CPU tensors: awkward batches, the choice of a form, refusals and tracing."""

import pytest
import torch

from autotune.runtime.layer.schedule import CHUNK_BYTES, Options, Shape, schedule_for
from tests.layer.models import checkpoint, config_of, quantized
from tests.layer.serving import FORMS, FP16_ERROR, Server, error, requests_for
from tests.layer.spies import intercept

CONFIG = config_of("deepseek-v3", num_attention_heads=2)
WEIGHTS = checkpoint(CONFIG)
NAMES = ("hidden", "kv_cache", "block_table", "cu_seqlens", "seq_lens")


@pytest.fixture
def layer(kernels):
    return kernels.MLALayer.from_state_dict(CONFIG, WEIGHTS)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("counts", "padding", "longest"),
    [((1, 0, 1), 1, 1), ((1, 2, 2), 1, 2), ((3,), 61, 64), ((0,), 1, 1), ((1,), 0, 1)],
    ids=["idle between decodes", "uneven", "context behind padding", "only padding", "one token"],
)
def test_a_batch_whose_sizes_look_even_or_fresh_need_not_be(layer, form, counts, padding, longest):
    steps = [(60,) * len(counts), counts]
    requests = requests_for(CONFIG, steps)
    at_once, server = Server(requests).step(layer, [*map(len, requests)]), Server(requests)
    server.step(layer, steps[0])
    parts = server.step(layer, counts, after=padding, max_seqlen_q=longest, max_seq_len=64, **FORMS[form])
    for part, whole in zip(parts, at_once, strict=True):
        assert error(torch.cat([whole[:60], part]), whole) < FP16_ERROR


@pytest.mark.parametrize("form", FORMS)
def test_a_token_beyond_its_length_is_padding(layer, form):
    requests = requests_for(CONFIG, [(2, 2, 2)])
    server, expected = Server(requests), Server([requests[1][1:], requests[2]])
    *tensors, lengths = server.arguments((2, 2, 2))
    out = layer(*tensors, lengths.new_tensor([0, 1, 2]), max_seqlen_q=2, max_seq_len=2, **FORMS[form])
    assert not out[:3].any() and error(out[3:], expected.serve(layer, [(1, 2)])) < FP16_ERROR
    assert int(server.cache.isfinite().all(-1).sum()) == 3


def test_no_rows_or_no_sequences_give_zeros(layer):
    hidden, cache, table, offsets, lengths = Server(requests_for(CONFIG, [(2,)])).arguments((2,))
    assert layer(hidden[:0], cache, table, 0 * offsets, lengths, max_seqlen_q=0).shape == (0, 192)
    assert torch.equal(layer(hidden, cache, table[:0], offsets[:1], lengths[:0], max_seqlen_q=0), 0 * hidden)


@pytest.mark.parametrize(
    ("options", "rows"),
    [({}, [140]), ({"max_total_len": 103}, [103]), ({"chunk_size": 50, "max_total_len": 103}, [3, 50, 50, 3])],
)
def test_the_bounds_decide_how_many_rows_are_expanded(kernels, layer, monkeypatch, options, rows):
    steps, seen = [(68, 32), (2, 1)], []
    requests = requests_for(CONFIG, steps)
    server, expected = Server(requests), Server(requests)
    for one in (server, expected):
        one.step(layer, steps[0])

    def gather(real, out, **others):
        seen.append(len(out))
        real(out=out.fill_(torch.nan), **others)

    intercept(monkeypatch, kernels, "caches.gather", gather)
    ours = server.serve(layer, steps[1:], form="expanded", max_seq_len=70, **options)
    assert seen == rows and error(ours, expected.serve(layer, steps[1:], form="absorbed")) < FP16_ERROR


@pytest.mark.parametrize(
    ("tokens", "batch", "q_len", "kv_len", "passes"),
    [
        (32, 32, 1, 1, 0),
        (128, 32, 4, 4096, 0),
        (160, 1, 160, 1 << 17, 0),  # the forms cost the same at 171 tokens
        (180, 1, 180, 1 << 17, 17),
        (16, 1, 16, 16, 1),
        (1 << 17, 32, 4096, 4096, 1),  # more than a chunk, but no more than the new tokens
        (355, 256, 100, 64 << 7, 0),  # in groups: padding each sequence to 100 rows would take gigabytes
    ],
)
def test_the_cheaper_form_is_chosen_within_a_bound_on_memory(tokens, batch, q_len, kv_len, passes):
    shape = Shape(128, 128, 128, True, False, 1e-6, 0.1, 1.0)
    schedule = schedule_for(shape, Options(q_len, kv_len), tokens, batch, kv_len)
    assert (schedule.passes, schedule.is_mixed) == (passes, tokens < batch * q_len)
    assert all(schedule.rows(i, tokens) <= max(tokens, CHUNK_BYTES // (128 * 256 * 2)) for i in range(passes))


@pytest.mark.parametrize(
    ("name", "change", "kind", "message"),
    [
        ("hidden", lambda x: x.tolist(), TypeError, "hidden must be a torch.Tensor"),
        ("hidden", lambda x: x.bfloat16(), TypeError, "hidden must be torch.float16"),
        ("hidden", lambda x: x[None], ValueError, "hidden must have 2 dimensions"),
        ("hidden", lambda x: x[:, :64], ValueError, r"hidden must be \[tokens, 192\]"),
        ("hidden", lambda x: x.to("meta"), ValueError, "hidden is on meta, but the layer is on cpu"),
        ("kv_cache", lambda x: x.bfloat16(), TypeError, "kv_cache must be torch.float16 or"),
        (
            "kv_cache",
            lambda x: x.new_empty(2, 16, 656, dtype=torch.uint8),
            ValueError,
            "kv_cache is 656 wide.* 576 wide",
        ),
        ("kv_cache", lambda x: x[:1].expand(4, -1, -1), ValueError, "the rows of kv_cache overlap"),
        ("block_table", lambda x: x.short(), TypeError, "block_table must be torch.int32"),
        ("block_table", lambda x: x[:, :0], ValueError, "the size of block_table or kv_cache is 0"),
        ("cu_seqlens", lambda x: x[1:], ValueError, r"cu_seqlens must be \[3\]"),
        ("cu_seqlens", lambda x: 2 * x, ValueError, "cu_seqlens that fall, or that leave the rows of hidden"),
        ("seq_lens", lambda x: x[1:], ValueError, r"seq_lens must be \[2\]"),
        ("max_seqlen_q", lambda _: 2, ValueError, "3 new tokens, which is more than max_seqlen_q"),
        ("max_seqlen_q", lambda _: None, TypeError, "max_seqlen_q must be an int"),
        ("max_seq_len", lambda _: torch.tensor(3), TypeError, "max_seq_len must be an int, not Tensor"),
        ("max_total_len", lambda _: 4, ValueError, "add up to 5, which is more than max_total_len"),
        ("kv_scale", lambda _: 1.0, ValueError, "kv_scale is only for"),
        ("form", lambda _: "prefill", ValueError, "form must be 'absorbed', 'expanded'"),
        ("chunk_size", lambda _: 0, ValueError, "chunk_size must be at least 1"),
    ],
)
def test_a_wrong_argument_is_named_before_the_cache_is_written(layer, name, change, kind, message):
    server = Server(requests_for(CONFIG, [(3, 2)]))
    arguments = dict(zip(NAMES, server.arguments((3, 2)), strict=True), max_seqlen_q=3, form="expanded")
    with pytest.raises(kind, match=message):
        layer(**arguments | {name: change(arguments.get(name))})
    assert server.cache.isnan().all()


@pytest.mark.parametrize("fp8", [False, True])
def test_one_traced_graph_serves_prefill_and_decode(kernels, fp8):
    layer = kernels.MLALayer.from_state_dict(CONFIG, quantized(WEIGHTS)[0] if fp8 else WEIGHTS)
    steps, scale = [(20, 7), (9, 30), (1, 1)], {"kv_scale": torch.tensor(0.05)} if fp8 else {}
    requests = [request.requires_grad_() for request in requests_for(CONFIG, steps)]
    eager, traced = (Server(requests, torch.float8_e4m3fn if fp8 else None) for _ in range(2))
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for counts, stance in zip(steps, ("default", "default", "fail_on_recompile"), strict=True):
        with torch.compiler.set_stance(stance):
            ours = traced.serve(compiled, [counts], **scale)
        assert torch.equal(ours, eager.serve(layer, [counts], **scale)) and not ours.requires_grad
