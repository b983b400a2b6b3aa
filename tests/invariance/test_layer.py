"""A request's outputs and keys are the same alone and in any batch."""

import pytest
import torch

from autotune.runtime.layer import OPERATIONS, SPARSE_FUSED, SPARSE_OPERATIONS
from tests.layer.models import checkpoint, config_of, quantized
from tests.layer.serving import E4M3_ERROR, FP16_ERROR, Server, error, requests_for
from tests.layer.sparse_serving import SparseServer, sparse_config
from tests.packages import untuned_package
from tests.tensors import DEVICES

STEPS = [(70, 3, 9), (1, 30, 0), (2, 1, 2), (1, 1, 1)]


@pytest.fixture(scope="module")
def kernels(builder):
    return untuned_package(builder, (*OPERATIONS, *SPARSE_OPERATIONS, *SPARSE_FUSED))


def layer_of(kernels, device="cpu", fp8=False, **options):
    config = config_of("deepseek-v3")
    weights = checkpoint(config, device=device)
    return config, kernels.MLALayer.from_state_dict(config, quantized(weights)[0] if fp8 else weights, **options)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("fp8", [False, True])
def test_each_request_has_the_bits_that_it_has_alone(kernels, device, fp8):
    config, layer = layer_of(kernels, device, fp8, batch_invariant=True)
    requests = requests_for(config, STEPS, device=device)

    together = Server(requests).serve(layer, STEPS, before=2, after=40)

    steps = [[(count,) for count in counts if count] for counts in zip(*STEPS, strict=True)]
    alone = [Server([request]).serve(layer, own) for request, own in zip(requests, steps, strict=True)]
    assert torch.equal(together, torch.cat(alone))
    usual = Server(requests).serve(layer, STEPS, batch_invariant=False)
    assert 0 < error(together, usual) < (E4M3_ERROR if fp8 else FP16_ERROR)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "heads", "fp8", "page_size"), [("deepseek-v3.2", 40, True, 16), ("glm-5", 3, False, 1)]
)
def test_so_has_each_request_of_a_sparse_layer(kernels, device, name, heads, fp8, page_size):
    """The second request alone is so short that its lists could be cut."""
    config = sparse_config(name, num_attention_heads=heads, index_topk=256)
    weights, steps = checkpoint(config, device=device), [(290, 3, 70), *STEPS[1:]]
    layer = kernels.MLALayer.from_state_dict(config, quantized(weights)[0] if fp8 else weights, batch_invariant=True)
    requests = requests_for(config, steps, device=device)

    together = SparseServer(requests, fp8, page_size).serve(layer, steps, before=2, after=40)

    apart = [[(count,) for count in counts if count] for counts in zip(*steps, strict=True)]
    alone = [SparseServer([one], fp8, page_size).serve(layer, own) for one, own in zip(requests, apart, strict=True)]
    assert torch.equal(together, torch.cat(alone))
    usual = SparseServer(requests, fp8, page_size).serve(layer, steps, batch_invariant=False)
    assert error(together[:256], usual[:256]) < (E4M3_ERROR if fp8 else FP16_ERROR)


def test_the_expanded_form_is_refused_before_the_cache_is_written(kernels):
    config, layer = layer_of(kernels)
    server = Server(requests_for(config, STEPS))

    with pytest.raises(ValueError, match="only the absorbed form is batch-invariant"):
        server.step(layer, STEPS[0], batch_invariant=True, form="expanded")
    assert server.cache.isnan().all()
