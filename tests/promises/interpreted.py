"""The cases on the Triton kernels in the interpreter, which needs a process that has not imported Triton yet."""

import torch

from autotune.runtime.layer import MIXED_GLUE
from tests.interpreter import Interpreted
from tests.layer.models import checkpoint
from tests.promises.cases import Trial
from tests.promises.layer_cases import Scene

FP16 = {"dtype": "fp16", "kv_dtype": "fp16"}
INTERPRETED = (
    "layer_prepare", "mla_decode", "gather_mla", "mla_prefill", "merge_states", *MIXED_GLUE,
    "layer_index", "append_indexer_k", "paged_indexer_logits", "sparse_mla",
)  # fmt: skip


def run_case(case, form, folder):
    case(Trial(Interpreted(folder), "cpu", form))


def run_layer_case(case, config, new_tokens, options, folder):
    """The products stay with the references."""
    torch.manual_seed(0)
    own = Interpreted(folder, ops=INTERPRETED)
    layer = own.layer_class().from_state_dict(config, checkpoint(config))
    case(Scene(Trial(own, "cpu", FP16), layer, new_tokens, **options))
