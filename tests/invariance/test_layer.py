"""A request's outputs and keys are the same alone and in any batch."""

import pytest
import torch

from autotune.runtime.layer import OPERATIONS
from tests.layer.models import checkpoint, config_of, quantized
from tests.layer.serving import E4M3_ERROR, FP16_ERROR, Server, error, requests_for
from tests.packages import untuned_package
from tests.tensors import DEVICES

STEPS = [(70, 3, 9), (1, 30, 0), (2, 1, 2), (1, 1, 1)]


@pytest.fixture(scope="module")
def kernels(builder):
    return untuned_package(builder, OPERATIONS)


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


def test_the_expanded_form_is_refused_before_the_cache_is_written(kernels):
    config, layer = layer_of(kernels)
    server = Server(requests_for(config, STEPS))

    with pytest.raises(ValueError, match="only the absorbed form is batch-invariant"):
        server.step(layer, STEPS[0], batch_invariant=True, form="expanded")
    assert server.cache.isnan().all()
