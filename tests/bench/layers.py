"""Small calls of the whole layer."""

from dataclasses import replace

from autotune.measure import layer_check, layer_problem
from autotune.workloads.layer import LayerCall
from autotune.workloads.models import deploy

TOPK = 32


def small(name="deepseek-v3", sizes=(2, 9, 70), **changes):
    whole = deploy(name)
    narrowed = {"q_lora_rank": whole.model.q_lora_rank and 128, "index_topk": whole.model.index_topk and TOPK}
    model = replace(whole.model, hidden_size=256, num_attention_heads=2, **narrowed)
    return LayerCall(name, replace(whole, model=model, **changes), *sizes)


def staged(kernels, call, lengths=(), **loading):
    """The layer, its weights, its inputs, and the check on those."""
    weights = layer_problem.checkpoint(call.deployment, "cpu")
    module = kernels.MLALayer.from_state_dict(layer_problem.config(call.deployment), weights, **loading)
    tensors = layer_problem.inputs(call, "cpu", lengths)
    return module, weights, tensors, layer_check.sanity_check(call, weights, tensors)
