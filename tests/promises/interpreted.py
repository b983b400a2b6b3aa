"""The cases on the Triton kernels in the interpreter, which needs a process that has not imported Triton yet."""

import torch

from autotune.emit.cached import import_package
from tests.kernels.interpreter import Interpreted
from tests.layer.models import checkpoint
from tests.promises.cases import Trial
from tests.promises.layer_cases import Scene

FP16 = {"dtype": "fp16", "kv_dtype": "fp16"}


def run_case(case, form, folder):
    case(Trial(Interpreted(folder), "cpu", form))


def run_layer_case(case, package, config, new_tokens, options, folder):
    """The products stay with the references."""
    torch.manual_seed(0)
    planning = Interpreted(folder)
    later = Interpreted(folder)
    layer = import_package(package).MLALayer.from_state_dict(config, checkpoint(config))
    dense = {name: getattr(later, name) for name in ("mla_decode", "gather_mla", "mla_prefill", "merge_states")}
    layer.kernels = layer.kernels._replace(**dense, layer_prepare=planning.layer_prepare)
    names = "layer_index", "append_indexer_k", "paged_indexer_logits", "sparse_mla"
    usual = type(layer).sparse_kernels
    type(layer).sparse_kernels = usual._replace(**{name: getattr(later, name) for name in names})
    try:
        case(Scene(Trial(planning, "cpu", FP16), layer, new_tokens, **options))
    finally:
        type(layer).sparse_kernels = usual
