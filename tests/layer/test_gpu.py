"""The layer on a GPU: its three forms against each other and against the CPU, and in graphs."""

import copy
import warnings

import pytest
import torch

import autotune
from tests.layer.models import checkpoint, config_of, quantized
from tests.layer.serving import E4M3_ERROR, FORMS, FP16_ERROR, Server, error, requests_for

pytestmark = pytest.mark.gpu

# Lengths straddle tiles and pages. The second step has a decode, an idle request and a prefill over a context.
STEPS = [(300, 129, 1, 64), (1, 0, 200, 65), (2, 1, 2, 2), (1, 1, 1, 1)]
CASES = [
    ("deepseek-v3", 16, torch.bfloat16, False, None),
    ("deepseek-v3", 16, torch.bfloat16, True, None),
    ("deepseek-v2-lite", 16, torch.float16, False, torch.float8_e4m3fn),
    ("glm-4.7-flash", 5, torch.float16, True, None),
    ("glm-4.7-flash", 20, torch.bfloat16, False, torch.float8_e4m3fn),
]


@pytest.fixture(scope="module")
def kernels():
    """With the shipped tables, so that tuned kernels meet each other. Stale rows are another test's concern."""
    with warnings.catch_warnings(action="ignore"):
        return autotune.load()


def layer_of(kernels, name="deepseek-v3", heads=16, dtype=torch.float16, fp8=False):
    config = config_of(name, num_attention_heads=2 * heads)
    weights = checkpoint(config, dtype)
    return config, kernels.MLALayer.from_state_dict(config, quantized(weights)[0] if fp8 else weights, tp=2, rank=1)


@pytest.mark.parametrize(("name", "heads", "dtype", "fp8", "kv_dtype"), CASES)
def test_one_piece_chunks_and_absorbed_decode_agree(kernels, name, heads, dtype, fp8, kv_dtype):
    """With fp8 weights, only the expanded form rounds the latents, and rounding to e4m3 magnifies any difference."""
    config, layer = layer_of(kernels, name, heads, dtype, fp8)
    requests, limit = requests_for(config, STEPS, dtype), FP16_ERROR * (8 if dtype == torch.bfloat16 else 1)
    on_cpu = Server(requests, kv_dtype, 64).serve(layer, STEPS)
    layer, requests = layer.cuda(), [request.cuda() for request in requests]
    whole, *others = (Server(requests, kv_dtype, 64).serve(layer, STEPS, after=3, **form) for form in FORMS.values())
    assert max(error(other, whole) for other in others) < (E4M3_ERROR if fp8 else limit)
    assert error(whole, on_cpu) < (E4M3_ERROR if fp8 or kv_dtype else limit)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("fp8", [False, True])
def test_a_graph_follows_lengths_that_change_in_place(kernels, form, fp8):
    steps, rows = [(2, 2, 2, 2), (1, 0, 2, 1), (2, 1, 0, 0), (0, 0, 0, 0), (1, 2, 2, 2)], 8
    config, layer = layer_of(kernels, fp8=fp8)
    layer, options = layer.cuda(), {"max_seqlen_q": 2, **FORMS[form]}
    server = Server(requests_for(config, [STEPS[0], *steps], device="cuda"), page_size=64)
    server.step(layer, STEPS[0])
    eager = copy.deepcopy(server)
    hidden, cache, table, offsets, lengths = copy.copy(server).arguments((0, 0, 0, 0), after=rows)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = layer(hidden, cache, table, offsets, lengths, **options)
    for counts in steps:
        arguments = eager.arguments(counts, after=rows - sum(counts))
        for captured, new in ((hidden, arguments[0]), (offsets, arguments[3]), (lengths, arguments[4])):
            captured.copy_(new)
        graph.replay()
        assert torch.equal(out, layer(*arguments, **options)), counts
        assert out[: sum(counts)].any(1).all() and not out[sum(counts) :].any()


def test_inductor_gives_the_eager_bits(kernels):
    config, layer = layer_of(kernels)
    layer, requests = layer.cuda(), requests_for(config, STEPS, device="cuda")
    compiled = torch.compile(layer, fullgraph=True)
    assert torch.equal(Server(requests).serve(compiled, STEPS), Server(requests).serve(layer, STEPS))
