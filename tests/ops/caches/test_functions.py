"""The public functions of an emitted package, on CPU tensors and on a GPU."""

import pytest
import torch

from tests.ops.caches.cases import CASES
from tests.tensors import DEVICES, ints, zeros

pytestmark = pytest.mark.filterwarnings("error:append|gather|quantize")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", CASES)
def test_known_answers(kernels, case, device, dtype):
    case(kernels, device, dtype)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("pages", "page_size"), [(0, 8), (2, 0)])
def test_an_empty_cache_takes_a_step_with_no_token(kernels, device, pages, page_size):
    rows, cache = zeros(0, 576, device=device), zeros(pages, page_size, 576, device=device)

    kernels.append_mla(*rows.split(512, 1), cache, ints(device))

    assert kernels.gather_mla(cache, ints(device, [1]), ints(device, 0, 0), out=rows) is rows


GOOD = {
    "append_mla": {"latent": zeros(2, 512), "k_rope": zeros(2, 64), "slots": ints("cpu", 0, 1)},
    "gather_mla": {"block_table": ints("cpu", [0]), "cu_seqlens": ints("cpu", 0, 2), "out": zeros(2, 576)},
}


@pytest.mark.parametrize("op", GOOD)
@pytest.mark.parametrize(
    ("cache", "kv_scale", "message"),
    [
        (zeros(2, 4, 656, dtype=torch.uint8), 1.0, "holds its own scales"),
        (zeros(2, 4, 657, dtype=torch.uint8)[..., 1:], None, "each row of kv_cache must start on a 16-byte"),
        (zeros(2, 4, 656), None, "kv_cache must be torch.float8_e4m3fn or torch.uint8"),
    ],
)
def test_a_misused_656_byte_cache_is_named(kernels, op, cache, kv_scale, message):
    with pytest.raises((TypeError, ValueError), match=message):
        getattr(kernels, op)(kv_cache=cache, kv_scale=kv_scale, **GOOD[op])


PAGES = zeros(2, 4 * 132, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k_cache": PAGES[:, :512]}, "a page of k_cache must have 132 bytes for each key"),
        ({"k_cache": PAGES.view(2, 4, 132)[:, ::2]}, "each page of k_cache must be contiguous"),
        ({"k_cache": PAGES[:, 1:133]}, "start on a 4-byte boundary"),
    ],
)
def test_a_bad_argument_of_the_indexers_writer_is_named(kernels, change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        kernels.append_indexer_k(**{"k": zeros(2, 128), "k_cache": PAGES, "slots": ints("cpu", 0, 1)} | change)


def test_a_lone_number_has_no_channels_to_quantise(kernels):
    with pytest.raises(ValueError, match="x must have at least 1 dimension"):
        kernels.quantize_fp8(zeros())


def test_none_takes_scratch(kernels):
    assert [kernels.scratch_bytes(op, tokens=4096, kv_dtype="fp8") for op in GOOD] == [0, 0]
