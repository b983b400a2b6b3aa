"""A sparse layer's fused decode step: what it launches, and on Hopper how it compares with the plain step."""

import copy
import io

import pytest
import torch
from safetensors.torch import load_model, save_model

from autotune.runtime.dispatch import Dispatcher
from autotune.runtime.launcher import describe_gpu
from autotune.runtime.layer import OPERATIONS, SPARSE_FUSED, SPARSE_OPERATIONS
from autotune.runtime.layer.indexer import are_joined
from autotune.runtime.layer.kernels import Kernels
from autotune.runtime.reference.codes import dequantized, indexer_parts, unpacked_rows
from autotune.runtime.selection import GONE, Group, Row
from tests.layer.models import FP8, checkpoint, quantized
from tests.layer.recorded import Unbacked, shipped_dispatchers
from tests.layer.repeats import require_same_bits_under_load
from tests.layer.serving import E4M3_ERROR, FP16_ERROR, error, requests_for
from tests.layer.sparse_serving import SparseServer, shared_layer, shared_share, sparse_config
from tests.samples import H100

NAMES = (*OPERATIONS, *SPARSE_OPERATIONS, *SPARSE_FUSED)
TOP_K = 128
MODELS = {
    "v3.2": ("deepseek-v3.2", dict(num_attention_heads=16, index_n_heads=64, hidden_size=7168), torch.bfloat16, True),
    "v3.2-wide": ("deepseek-v3.2", dict(num_attention_heads=128, index_n_heads=6), torch.float16, False),
    "glm": ("glm-5", dict(num_attention_heads=8, index_n_heads=32, hidden_size=9224), torch.bfloat16, False),
    "glm-odd": ("glm-5", dict(num_attention_heads=3, index_n_heads=70, q_lora_rank=2048), torch.float16, True),
}
# A context, and then decodes that cross pages and index_topk, with idle sequences and uneven drafts.
STEPS = {
    "lone": [(300,), (1,), (4,), (1,)],
    "few": [(191, 126, 0), (1, 1, 1), (3, 3, 3), (0, 2, 1), (8, 8, 7)],
    "many": [[(37 * i) % 290 for i in range(70)], [1] * 70, [1 + (i % 9 > 0) for i in range(70)]],
}


def layers_of(kernels, model, device="cpu", **options):
    """The config, a layer, and the same without its indexer."""
    name, sizes, dtype, fp8 = MODELS[model]
    scheme = FP8 | {"scale_fmt": "ue8m0"} if fp8 and "v3" in model else FP8 if fp8 else None
    config = sparse_config(name, **sizes, index_topk=TOP_K, quantization_config=scheme)
    weights = quantized(checkpoint(config, dtype))[0] if fp8 else checkpoint(config, dtype)
    load = kernels.MLALayer.from_state_dict
    layers = load(config, weights, **options), shared_layer(load, config, weights)
    return config, *(layer.to(device) for layer in layers)


def unfused(layer):
    plain, held = copy.copy(layer), layer.kernels.dispatchers
    plain.kernels = type(layer.kernels)({name: held[name] for name in held.keys() - SPARSE_FUSED}, {})
    return plain


@pytest.fixture(scope="module")
def dispatchers(tmp_path_factory):
    return shipped_dispatchers(NAMES, tmp_path_factory)


def launched(dispatchers, layer, counts, **options):
    """The operations, with one word for all the launches of each."""
    card, folders = Unbacked(), {one.kernels: op for op, one in dispatchers.items()}
    layer.kernels = Kernels(dispatchers, {}, lambda device: card)
    hidden, cache = layer.absorb.new_empty(sum(counts), len(layer.o)), torch.empty(8, 64, 656, dtype=torch.uint8)
    indices = (torch.empty(size, dtype=torch.int32) for size in ((len(counts), 2560), len(counts) + 1, len(counts)))
    options |= {"index_cache": torch.empty(8, 64, 132, dtype=torch.uint8)} if layer.has_indexer else {}
    if options.pop("selects", not layer.has_indexer):
        options["selection"] = torch.empty(len(hidden), TOP_K, dtype=torch.int32)
    layer(hidden, cache, *indices, max_seqlen_q=max(counts), **options)
    cubins = (one for _, one, *_ in card.launches if one != "cublas" and one.stem not in ("quantize", "merge_parts"))
    names = (next(folders[folder] for folder in cubin.parents if folder in folders) for cubin in cubins)
    return " ".join("product" if "gemm" in name else name.removeprefix("layer_") for name in names)


@pytest.mark.filterwarnings("ignore::autotune.runtime.selection.UntunedWarning")
def test_a_decode_step_launches_only_what_it_needs(kernels, dispatchers):
    _, full, shared = layers_of(kernels, "v3.2")
    start, end = "product index_norm product sparse_pre", "sparse_mla gen_post product"
    picks = f"{start} paged_indexer_logits topk_indices"

    for counts in [1], [3] * 256, [2, 0, 1]:
        assert launched(dispatchers, full, counts) == f"{picks} {end}"
    assert launched(dispatchers, full, [1], selects=True) == f"{picks} {end}"
    assert launched(dispatchers, full, [2] * 32, selects=True) == f"{picks} rows {end}"
    assert launched(dispatchers, full, [1] * 8, max_seq_len=TOP_K) == f"{start} topk_indices {end}"
    assert launched(dispatchers, shared, [3] * 8) == f"product q_norm product sparse_pre {end}"


@pytest.mark.filterwarnings("ignore::autotune.runtime.selection.UntunedWarning")
@pytest.mark.parametrize(
    ("counts", "options"), [([9], {}), ([4] + [1] * 31, {}), ([1] * 8, {"chunk_size": 7}), ([4] * 256, {})]
)
def test_a_long_or_uneven_step_and_one_in_chunks_are_not_fused(kernels, dispatchers, counts, options):
    assert "sparse_pre" not in launched(dispatchers, layers_of(kernels, "v3.2")[1], counts, **options)


@pytest.mark.filterwarnings("ignore::autotune.runtime.selection.UntunedWarning")
def test_query_matrices_that_lie_apart_take_a_product_each(kernels, dispatchers):
    _, layer, _ = layers_of(kernels, "v3.2")
    before = launched(dispatchers, layer, [1])
    layer.q_b = layer.q_b.clone()

    assert launched(dispatchers, layer, [1]) == before.replace("index_norm product", "index_norm product product")


@pytest.mark.parametrize("model", ["v3.2", "glm"])
def test_the_query_matrices_stay_together_and_keep_their_values(kernels, model):
    _, layer, _ = layers_of(kernels, model)
    torch.save(layer, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    moved, empty = copy.deepcopy(layer).half(), copy.deepcopy(layer).to_empty(device="cpu")
    empty.load_state_dict(layer.state_dict())

    for one in (layer, loaded, moved, empty):
        assert are_joined(one._buffers)
        for name in ("q_b", "index_q"):
            assert torch.equal(one.get_buffer(name), layer.get_buffer(name).to(one.get_buffer(name).dtype))


@pytest.mark.filterwarnings("ignore::autotune.runtime.selection.UntunedWarning")
def test_so_do_matrices_of_which_the_user_has_tuned_only_one(kernels, dispatchers):
    (_, layer, _), product = layers_of(kernels, "v3.2"), dispatchers["fp8_block_gemm"]

    def products(*tuned, card=H100):
        groups = [Group({"n": n, "k": 128, "dtype": "bf16", "x_dtype": "bf16"}, [Row({"m": 8}, GONE)]) for n in tuned]
        own = Dispatcher(product.op, product.catalog._replace(own={card: groups}), product.kernels)
        return launched(dispatchers | {"fp8_block_gemm": own}, layer, [1]).count("product")

    assert [products(), products(3072), products(3072, 3072 + 8192)] == [3, 4, 3]
    assert products(3072, card=H100._replace(name="its twin")) == 4


def test_safetensors_saves_the_joined_matrices_and_a_state_is_still_the_layers_memory(kernels, tmp_path):
    (_, layer, _), (_, other, _) = (layers_of(kernels, "glm-odd") for _ in range(2))

    save_model(layer, tmp_path / "layer")
    load_model(other, tmp_path / "layer")
    layer.state_dict()["q_b_scale"].zero_()

    assert torch.equal(other.index_q, layer.index_q) and other.q_b_scale.all() and not layer.q_b_scale.any()


@pytest.fixture
def on_hopper():
    if describe_gpu(0).arch != 90:
        pytest.skip("only Hopper has the fused kernels")


def cached_keys(server, dtype):
    """Both caches as floats, with a row for each slot."""
    cache = server.cache.cpu()
    rows = unpacked_rows(cache.view(torch.uint8), dtype) if cache.itemsize == 1 else cache
    codes, scales = (part.flatten(0, 1).clone() for part in indexer_parts(server.index_cache.cpu()))
    return rows.flatten(0, 1).float(), dequantized(codes.view(torch.float8_e4m3fn), scales.view(torch.float32), 1)


@pytest.mark.gpu
@pytest.mark.usefixtures("on_hopper")
@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("steps", STEPS)
@pytest.mark.parametrize("model", MODELS)
def test_it_caches_picks_and_attends_as_the_plain_step_does(kernels, model, steps, scaled):
    """A near tie may go either way, so the plain step attends to the fused one's picks."""
    (context, *decodes), (*_, dtype, fp8) = STEPS[steps], MODELS[model]
    page_size = {"lone": 1, "few": 48, "many": 64}[steps]
    config, full, shared = layers_of(kernels, model, "cuda", hadamard=steps != "few")
    ours = SparseServer(requests_for(config, STEPS[steps], dtype, "cuda"), scaled, page_size)
    ours.step(full, context)
    ours.picks = [*map(torch.zeros_like, ours.picks)]
    plain, followers = copy.deepcopy(ours), [copy.deepcopy(ours) for _ in range(2)]
    limit = E4M3_ERROR / 4 if fp8 or scaled else FP16_ERROR * (8 if dtype == torch.bfloat16 else 1)
    for counts in decodes:
        padding = (0, 0) if steps == "lone" else (1, 2)
        found = torch.cat(ours.step(full, counts, *padding))
        plain.step(unfused(full), counts, *padding)
        fused, wanted = (
            torch.cat(server.step(layer, counts, *padding, selection=ours.selections[-1]))
            for server, layer in zip(followers, (shared, unfused(shared)), strict=True)
        )
        assert error(found, wanted) < limit and error(fused, wanted) < limit, counts

    for own, other in zip(cached_keys(ours, dtype), cached_keys(plain, dtype), strict=True):
        is_used = other.isfinite().all(1) & other.any(1)
        assert torch.equal(own.isfinite().all(1) & own.any(1), is_used) and is_used.sum() == sum(ours.done)
        assert error(own[is_used], other[is_used]) < 0.06  # a scale that differs in its last bit rounds a key anew
    assert shared_share(ours.picks, plain.picks, TOP_K) > 0.97  # by chance it would be under 0.7


@pytest.mark.gpu
@pytest.mark.usefixtures("on_hopper")
@pytest.mark.parametrize("steps", ["lone", "many"])
def test_ten_thousand_runs_beside_other_reads_give_the_same_bits(kernels, steps):
    config, full, shared = layers_of(kernels, "v3.2", "cuda")
    context, *_, counts = STEPS[steps]
    server = SparseServer(requests_for(config, [context, counts], torch.bfloat16, "cuda"), True, 64)
    server.step(full, context)
    (hidden, cache, *tables), other = server.arguments(counts), server.cache.clone()
    options = dict(max_seqlen_q=max(counts), selection=server.table.new_empty(len(hidden), TOP_K))

    def call(hidden, out):
        between = full(hidden, cache, *tables, index_cache=server.index_cache, **options)
        return shared(between, other, *tables, out=out, **options)

    require_same_bits_under_load(call, hidden)
