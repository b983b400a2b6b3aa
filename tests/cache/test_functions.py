"""The public functions of an emitted package, on CPU tensors and on a GPU."""

import pytest
import torch

from tests.cache.cases import CASES, E4M3, OPS, ints, the_largest_fp16_values_come_back_finite
from tests.packages import untuned_package

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]

pytestmark = pytest.mark.filterwarnings("error:append|gather|quantize")


@pytest.fixture(scope="module")
def kernels(builder):
    return untuned_package(builder, OPS)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", CASES)
def test_known_answers(kernels, case, device, dtype):
    case(kernels, device, dtype)


def test_autocast_to_the_other_dtype_changes_nothing(kernels):
    with torch.autocast("cpu", torch.bfloat16):
        the_largest_fp16_values_come_back_finite(kernels, "cpu", torch.float16)


def round_trip(kernels, rows, cache, slots, table, bounds, kv_scale, out):
    kernels.append_mla(rows[:, :512], rows[:, 512:], cache, slots, kv_scale=kv_scale)
    return kernels.gather_mla(cache, table, bounds, kv_scale=kv_scale, out=out)


def trip(device, kv_scale, tokens=3):
    """Whole numbers that e4m3 holds exactly, in the second page of two."""
    rows = torch.randint(-8, 9, (tokens, 576), device=device).bfloat16()
    cache = torch.zeros(2, 8, 576, dtype=torch.uint8 if kv_scale else torch.bfloat16, device=device)
    indices = ints(device, *range(8, 8 + tokens)), ints(device, [1]), ints(device, 0, tokens)
    scale = torch.tensor(0.5, device=device) if kv_scale == "device" else kv_scale
    return rows, cache, *indices, scale, torch.zeros_like(rows)


@pytest.mark.parametrize("kv_scale", [None, 0.5, "device"])
@pytest.mark.parametrize("device", DEVICES)
def test_both_trace_as_one_graph(kernels, device, kv_scale):
    torch.compiler.reset()
    compiled = torch.compile(round_trip, fullgraph=True, backend="aot_eager")
    for tokens in (3, 5):
        arguments = trip(device, kv_scale, tokens)

        assert torch.equal(compiled(kernels, *arguments), arguments[0])
        assert arguments[1][1].any()


@pytest.mark.gpu
def test_a_captured_first_call_reads_its_slots_lengths_and_scale_at_replay(kernels):
    arguments = rows, cache, slots, table, bounds, scale, out = trip("cuda", "device", tokens=7)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        round_trip(kernels, *arguments)
    slots -= 8
    table[0, 0], bounds[1] = 0, 4
    scale.fill_(2)

    graph.replay()

    assert torch.equal(2 * cache.view(E4M3)[0, :7].bfloat16(), rows)
    assert torch.equal(out[:4], rows[:4])
    assert not out[4:].any()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("pages", "page_size"), [(2, 8), (0, 8), (2, 0)])
def test_nothing_to_store(kernels, device, pages, page_size):
    rows, cache, *rest, out = trip(device, None, 0)

    assert not round_trip(kernels, rows, cache[:pages, :page_size], *rest, out.fill_(1)).any()
    assert not cache.any()


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


CACHE = zeros(2, 4, 576)
GOOD = {
    "append_mla": {"latent": zeros(2, 512), "k_rope": zeros(2, 64), "slots": ints("cpu", 0, 1)},
    "gather_mla": {"block_table": ints("cpu", [0]), "cu_seqlens": ints("cpu", 0, 2), "out": zeros(2, 576)},
}
BAD_FOR_BOTH = [
    ({"kv_cache": zeros(2, 4, 656, dtype=torch.uint8), "kv_scale": 1.0}, "holds its own scales"),
    ({"kv_cache": zeros(2, 4, 657, dtype=torch.uint8)[..., 1:]}, "each row of kv_cache must start on a 16-byte"),
    ({"kv_cache": zeros(2, 4, 656)}, "kv_cache must be torch.float8_e4m3fn or torch.uint8"),
    ({"kv_cache": zeros(8, 576)}, "kv_cache must have 3 dimensions"),
    ({"kv_cache": zeros(2, 4, 576, dtype=torch.float32)}, "kv_cache must be torch.bfloat16 or"),
    ({"kv_cache": zeros(2, 4, 576, dtype=E4M3)}, "needs kv_scale"),
    ({"kv_cache": zeros(2, 4, 576, dtype=E4M3), "kv_scale": 0.0}, "kv_scale must be positive"),
    ({"kv_scale": 1.0}, "kv_scale is only for 8-bit codes"),
    ({"kv_cache": None}, "kv_cache must be a torch.Tensor"),
]


@pytest.mark.parametrize(
    ("op", "change", "message"),
    [
        *((op, *bad) for op in GOOD for bad in BAD_FOR_BOTH),
        ("append_mla", {"k_rope": zeros(3, 64)}, r"k_rope must be \[2, 64\]"),
        ("append_mla", {"slots": torch.arange(2)}, "slots must be torch.int32"),
        ("append_mla", {"latent": CACHE[0, :2, :512]}, "kv_cache shares memory with latent"),
        ("append_mla", {"kv_cache": CACHE[:1].expand(2, 4, 576)}, "the rows of kv_cache overlap"),
        ("gather_mla", {"cu_seqlens": ints("cpu", 2)}, r"cu_seqlens must be \[2\]"),
        ("gather_mla", {"starts": [0]}, "starts must be a torch.Tensor"),
        ("gather_mla", {"out": zeros(2, 576, dtype=torch.float16)}, "out must be torch.bfloat16, not"),
        ("gather_mla", {"out": CACHE[1]}, "out shares memory with kv_cache"),
    ],
)
def test_a_bad_argument_is_named(kernels, op, change, message):
    getattr(kernels, op)(kv_cache=CACHE, **GOOD[op])

    with pytest.raises((TypeError, ValueError), match=message):
        getattr(kernels, op)(**{"kv_cache": CACHE} | GOOD[op] | change)


PAGES = zeros(2, 4 * 132, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": zeros(2, 64)}, r"k must be \[tokens, 128\]"),
        ({"k_cache": PAGES[:, :512]}, "a page of k_cache must have 132 bytes for each key"),
        ({"k_cache": PAGES.view(2, 4, 132)[:, ::2]}, "each page of k_cache must be contiguous"),
        ({"k_cache": PAGES[:, 1:133]}, "start on a 4-byte boundary"),
        ({"k_cache": PAGES.float()}, "k_cache must be torch.float8_e4m3fn or torch.uint8"),
        ({"slots": ints("cpu", 0)}, r"slots must be \[2\]"),
    ],
)
def test_a_bad_argument_of_the_indexers_writer_is_named(kernels, change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        kernels.append_indexer_k(**{"k": zeros(2, 128), "k_cache": PAGES, "slots": ints("cpu", 0, 1)} | change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": zeros(2, 130).float()}, "x must be torch.bfloat16 or"),
        ({"x": zeros()}, "x must have at least 1 dimension"),
        ({"x": zeros(130, 2).T}, "the last dimension of x must be contiguous"),
        ({"scales": zeros(2, 1).float()}, r"scales must be \[2, 2\]"),
        ({"out": zeros(2, 130)}, "out must be torch.float8_e4m3fn or"),
    ],
)
def test_a_bad_argument_of_quantize_is_named(kernels, change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        kernels.quantize_fp8(**{"x": zeros(2, 130)} | change)


def test_none_takes_scratch(kernels):
    assert [kernels.scratch_bytes(op, tokens=4096, kv_dtype="fp8") for op in GOOD] == [0, 0]
