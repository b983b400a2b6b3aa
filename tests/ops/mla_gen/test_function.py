"""mla_gen_pre and mla_gen_post as their users meet them, on CPU tensors."""

from collections import namedtuple
from operator import attrgetter

import pytest
import torch

from autotune.runtime.ops._absorb import LAYOUTS
from tests.ops.mla_gen.sample import OP, engine_views, product
from tests.plans import call_of

X = torch.tensor([[[1, 2], [3, 4]]], dtype=torch.bfloat16)
WEIGHT = torch.tensor([[[1, 0, 1], [0, 1, 1]], [[2, 0, 0], [0, -1, 1]]], dtype=torch.bfloat16)
ANSWER = [[[1, 2, 3], [6, -4, 4]]]

Names = namedtuple("Names", "name x weight k n")
PRE, POST = Names("mla_gen_pre", "q_nope", "w_uk", 128, 512), Names("mla_gen_post", "attn", "w_uv", 512, 128)
both = pytest.mark.parametrize("names", [PRE, POST], ids=lambda names: names.name)


@both
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_each_head_has_its_own_weight_and_no_gradient_is_recorded(kernels, names, dtype):
    out = getattr(kernels, names.name)(**{names.x: X.to(dtype), names.weight: torch.nn.Parameter(WEIGHT.to(dtype))})
    assert (out.tolist(), out.dtype, out.requires_grad) == (ANSWER, dtype, False)


@both
@pytest.mark.parametrize("head_major", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_engines_views_are_honoured(kernels, names, layout, head_major):
    x, weight, out, joined = engine_views(3, 5, names.k, names.n, layout, head_major)
    assert getattr(kernels, names.name)(x, weight, out=out) is out
    assert torch.equal(out, product(x, weight)) and joined[..., names.n :].isnan().all()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_library_is_told_where_each_heads_matrices_lie(layout):
    x, weight, out, _ = engine_views(3, 5, 128, 512, layout)
    _, m, n, k, k_major, rows, batch, heads = OP.signature.vendor(describe_call(x, torch.nn.Parameter(weight), out))

    sizes = (m, k), (n, k) if k_major else (k, n), (m, n)
    wanted = x.transpose(0, 1), weight.mT if layout == "k_major" else weight, out.transpose(0, 1)
    for tensor, size, head, row in zip(wanted, sizes, heads, rows, strict=True):
        assert (tensor.shape, tensor.stride()) == ((batch, *size), (head, row, 1))


def describe_call(x, weight, out):
    return call_of(OP.name, q_nope=x, w_uk=weight, out=out)


def test_a_call_holds_the_real_strides():
    strides = attrgetter(*(name for name in OP.signature.variables if name.endswith("_stride")))
    call = describe_call(*engine_views(3, 5, 128, 512, "n_major")[:3])
    assert (call.layout, call.aligned, strides(call)) == ("n_major", True, (3 * 192, 192, 3 * 576, 576, 256 * 512, 512))
    call = describe_call(*engine_views(3, 5, 512, 128, "k_major", head_major=True)[:3])
    assert (call.layout, call.aligned, strides(call)) == ("k_major", True, (576, 5 * 576, 192, 5 * 192, 256 * 512, 512))


@pytest.mark.parametrize("shifted", range(3))
def test_any_tensor_off_16_bytes_makes_a_call_unaligned(shifted):
    tensors = list(engine_views(3, 5, 128, 512, "n_major")[:3])
    tensors[shifted] = tensors[shifted].as_strided(tensors[shifted].shape, tensors[shifted].stride(), 4)
    assert not describe_call(*tensors).aligned


@pytest.mark.parametrize(("tokens", "heads", "k", "n"), [(0, 2, 8, 8), (3, 0, 8, 8), (3, 2, 0, 8), (3, 2, 8, 0)])
def test_a_size_of_zero_gives_an_empty_sum_or_no_result(kernels, tokens, heads, k, n):
    out = kernels.mla_gen_pre(X.new_ones(tokens, heads, k), X.new_ones(heads, k, n))
    assert torch.equal(out, X.new_zeros(tokens, heads, n))


@both
def test_a_weight_with_no_contiguous_dimension_is_refused(kernels, names):
    with pytest.raises(ValueError, match=f"one of the last two dimensions of {names.weight} must be contiguous"):
        getattr(kernels, names.name)(X, WEIGHT[..., ::2])


@both
def test_no_call_needs_scratch(kernels, names):
    assert kernels.scratch_bytes(names.name, heads=16, tokens=8) == 0
    with pytest.raises(ValueError, match=r"layout must be (n_major or k_major|k_major or n_major)"):
        kernels.scratch_bytes(names.name, heads=16, tokens=8, layout="rows")
