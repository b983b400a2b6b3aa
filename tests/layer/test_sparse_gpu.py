"""The sparse layer on a GPU: its own kernels, against the CPU, and in graphs."""

import copy

import pytest
import torch

from tests.layer.glue import glue_of
from tests.layer.index_glue import CASES
from tests.layer.models import FP8, checkpoint, quantized
from tests.layer.serving import E4M3_ERROR, FP16_ERROR, Server, error, requests_for
from tests.layer.sparse_serving import SparseServer, shared_layer, shared_share, sparse_config
from tests.layer.test_gpu import kernels as kernels

pytestmark = pytest.mark.gpu

TOP_K = 128
# Groups of 64, 32, 2 and 1 rows, with lengths that straddle pages.
STEPS = [(200, 129, 1), (1, 0, 100), (2, 1, 2), (1, 1, 1)]


def layers_of(kernels, name="deepseek-v3.2", heads=16, dtype=torch.float16, fp8=False):
    """The config, a layer, and the same without its indexer."""
    sizes = {"num_attention_heads": heads, "index_n_heads": 32 if name == "glm-5" else 64, "index_topk": TOP_K}
    scheme = FP8 | {"scale_fmt": "ue8m0"} if fp8 else None
    config = sparse_config(name, **sizes, quantization_config=scheme)
    weights = quantized(checkpoint(config, dtype))[0] if fp8 else checkpoint(config, dtype)
    load = kernels.MLALayer.from_state_dict
    return config, load(config, weights), shared_layer(load, config, weights)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("case", CASES)
def test_the_glue(kernels, case, dtype):
    case(glue_of(kernels), "cuda", dtype)


@pytest.mark.parametrize(
    ("name", "heads", "dtype", "fp8", "scaled", "chunk_size"),
    [
        ("deepseek-v3.2", 16, torch.bfloat16, False, False, None),
        ("deepseek-v3.2", 16, torch.bfloat16, True, True, 100),
        ("glm-5", 8, torch.float16, False, False, 100),
        ("glm-5", 8, torch.bfloat16, False, True, None),
    ],
)
def test_the_gpu_picks_and_attends_as_the_cpu_does(kernels, name, heads, dtype, fp8, scaled, chunk_size):
    """A near tie may go either way, so the CPU attends to the GPU's picks."""
    config, layer, shared = layers_of(kernels, name, heads, dtype, fp8)
    requests = requests_for(config, STEPS, dtype)
    (on_cpu := SparseServer(requests, scaled, 64)).serve(layer, STEPS)
    on_gpu, follower = SparseServer([x.cuda() for x in requests], scaled, 64), SparseServer(requests, scaled, 64)
    follower.table, layer = on_gpu.table.cpu(), layer.cuda()
    limit = E4M3_ERROR if fp8 or scaled else FP16_ERROR * (8 if dtype == torch.bfloat16 else 1)
    for counts in STEPS:
        ours = torch.cat(on_gpu.step(layer, counts, 1, 2, chunk_size=chunk_size))
        theirs = torch.cat(follower.step(shared, counts, 1, 2, selection=on_gpu.selections[-1].cpu()))
        assert error(ours, theirs) < limit, counts
    assert shared_share(on_gpu.picks, on_cpu.picks, TOP_K) > 0.98  # by chance it would be 0.8


@pytest.mark.parametrize(("longest", "scaled"), [(1, False), (2, True)])
def test_a_graph_of_a_full_and_a_shared_layer_follows_lengths_that_change_in_place(kernels, longest, scaled):
    steps = [[min(count, longest) for count in step] for step in [(2, 2, 2), (1, 0, 2), (0, 0, 0), (2, 1, 1)]]
    (config, *layers), context, rows = layers_of(kernels), (191, 127, 1), 3 * longest
    full, shared = (layer.cuda() for layer in layers)
    server = SparseServer(requests_for(config, [context, *steps], device="cuda"), scaled, 64)
    eager = copy.deepcopy(server)
    others = [copy.deepcopy(server).cache for _ in range(2)]

    def both(other, keys, hidden, cache, *tables):
        options = {"max_seqlen_q": longest if len(hidden) == rows else max(context)}
        options["selection"] = hidden.new_empty((len(hidden), TOP_K), dtype=torch.int32)
        return shared(full(hidden, cache, *tables, index_cache=keys, **options), other, *tables, **options)

    for one, other in zip((server, eager), others, strict=True):
        both(other, one.index_cache, *one.arguments(context))
    captured = copy.copy(server).arguments((0, 0, 0), after=rows)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = both(others[0], server.index_cache, *captured)
    for counts in steps:
        arguments = eager.arguments(counts, after=rows - sum(counts))
        for place in (0, 3, 4):
            captured[place].copy_(arguments[place])
        graph.replay()
        assert torch.equal(out, both(others[1], eager.index_cache, *arguments)), counts
        assert out[: sum(counts)].any(1).all() and not out[sum(counts) :].any()


def test_a_call_never_waits_for_the_gpu(kernels):
    config, layer, _ = layers_of(kernels)
    layer, server = layer.cuda(), Server(requests_for(config, STEPS, device="cuda"), page_size=64)
    calls = [(server.arguments(counts), max(counts)) for counts in STEPS]
    torch.cuda.set_sync_debug_mode("error")
    try:
        for arguments, longest in calls:
            layer(*arguments, max_seqlen_q=longest, index_cache=server.index_cache)
    finally:
        torch.cuda.set_sync_debug_mode("default")
