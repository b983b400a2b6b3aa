"""load_state_dict brings new weights or changes nothing, and what release 0.1.0 saved still opens."""

import copy
import importlib
import pickle

import pytest
import torch

from tests.layer.models import checkpoint, quantized, yarn
from tests.layer.sparse_serving import sparse_config
from tests.layer.test_loading import CONFIG, STORED, WEIGHTS, contents, outputs
from tests.layer.test_loading import load as load

NEW = checkpoint(CONFIG)
SPARSE = sparse_config(index_topk=6)


@pytest.mark.parametrize("other", [{"rope_scaling": yarn(40, mscale=0.5)}, {"rope_interleave": False}])
@pytest.mark.parametrize("stored", [lambda weights: weights, lambda weights: quantized(weights)[0]])
def test_a_state_brings_its_weights_and_none_of_its_config(load, stored, other):
    layer, new = load(CONFIG, stored(WEIGHTS)), stored(NEW)
    layer.load_state_dict(load(CONFIG | other, new).state_dict())
    assert torch.equal(outputs(layer), outputs(load(CONFIG, new)))


@pytest.mark.parametrize(
    ("weights", "state", "message"),
    [
        (WEIGHTS, lambda load: load(CONFIG | {"rope_scaling": None}, NEW).state_dict(), "frequencies.* another RoPE"),
        (WEIGHTS, lambda load: load(CONFIG, NEW, tp=2).state_dict(), r"q_b'\] is \[192, 128\] .* is \[384, 128\]"),
        (WEIGHTS, lambda load: load(CONFIG, STORED).state_dict(), "in torch.uint8, but the layer's is .* in floats"),
        (STORED, lambda load: load(CONFIG, NEW).state_dict(), "in floats, but the layer's is .* in torch.uint8"),
        (STORED, lambda load: {"kv_b": load(CONFIG, STORED).kv_b + 1}, r"kv_b_scale'\] is missing. Give all of"),
        (WEIGHTS, lambda load: load(SPARSE, checkpoint(SPARSE)).state_dict(), "no tensor for .*index_q"),
        (WEIGHTS, lambda load: NEW, "no tensor for .*weight.* from_state_dict"),
    ],
)
def test_a_state_of_another_kind_is_refused_before_any_copy(load, weights, state, message):
    block = torch.nn.ModuleDict({"attention": load(CONFIG, weights)})
    before = contents(block)
    with pytest.raises(ValueError, match=message):
        block.load_state_dict({f"attention.{name}": x for name, x in state(load).items()}, strict=False)
    assert contents(block) == before


def test_an_emptied_layer_still_knows_its_rope(load):
    layer = load(CONFIG, WEIGHTS).to("meta").to_empty(device="cpu")
    with pytest.raises(ValueError, match="another RoPE"):
        layer.load_state_dict(load(CONFIG | {"rope_theta": 5e4}, NEW).state_dict())


def test_a_layer_from_inference_mode_is_updated_outside_it(load):
    with torch.inference_mode():
        made = load(CONFIG, copy.deepcopy(WEIGHTS))
        cast, copied = load(CONFIG, WEIGHTS).float().half(), copy.deepcopy(made)
    assert not any(tensor.is_inference() for tensor in (*made.buffers(), *cast.buffers()))
    for layer in (made, cast, copied):
        layer.load_state_dict((new := load(CONFIG, NEW)).state_dict())
        assert contents(layer) == contents(new)


# What a sparse layer with an indexer held in release 0.1.0, besides torch's own attributes.
SAVED_ATTRIBUTES = {"shape", "sparse", "has_indexer", "batch_invariant"}
SAVED_TUPLES = {
    "shape": ("schedule", "Shape", (2, 128, 128, True, False, 1e-6, 0.1352337788608801, 1.0)),
    "sparse": ("config", "Sparse", (6, 8, False, True)),
}
SAVED_BUFFERS = ["qkv_a", "q_b", "kv_b", "o", "q_norm", "kv_norm", "frequencies", "index_q", "index_kw", "index_norm"]


def test_a_layer_and_a_state_as_release_0_1_0_saved_them_open(kernels, load):
    layer, saved = load(SPARSE, checkpoint(SPARSE)), object.__new__(kernels.MLALayer)
    vars(saved).update({name: vars(layer)[name] for name in {*vars(torch.nn.Module()), *SAVED_ATTRIBUTES}})
    for name, (module, kind, fields) in SAVED_TUPLES.items():
        vars(saved)[name] = getattr(importlib.import_module(f"{kernels.__name__}.runtime.layer.{module}"), kind)(
            *fields
        )
    opened, other = pickle.loads(pickle.dumps(saved)), load(SPARSE, checkpoint(SPARSE))
    assert torch.equal(outputs(opened), outputs(layer))
    opened.load_state_dict({name: getattr(other, name) for name in SAVED_BUFFERS})
    assert torch.equal(outputs(opened), outputs(other))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "change",
    [
        lambda load, layer, weights: load(CONFIG, weights),
        lambda load, layer, weights: layer.bfloat16(),
        lambda load, layer, weights: layer.load_state_dict({"qkv_a": layer.qkv_a + 1}, strict=False),
        lambda load, layer, weights: copy.deepcopy(layer),
    ],
    ids=["loading", "a cast", "a state", "a copy"],
)
def test_the_layer_waits_for_its_own_copies(load, change):
    weights = {name: tensor.cuda() for name, tensor in WEIGHTS.items()}
    layer = load(CONFIG, WEIGHTS).cuda()
    torch.cuda._sleep(1 << 29)  # some tenths of a second
    change(load, layer, weights)
    assert torch.cuda.current_stream().query()
