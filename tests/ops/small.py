"""Runs kernel folders on small inputs, for compute-sanitizer to watch: `python -m tests.ops.small JOBS`.

JOBS is JSON: [[op, folder, form], ...]. Inputs are made and results checked on the CPU, so that few other kernels run.
"""

import json
import sys
from pathlib import Path

import torch
from torch.utils._pytree import tree_map_only

from autotune.measure import gate
from autotune.measure.pinned import pinned
from autotune.ops.problem import problem
from tests.sanitizer import on_two_sms
from tests.tensors import require_right

SHAPES = {
    "indexer_logits": {"heads": 20, "tokens": 6, "kv_len": 900},
    "paged_indexer_logits": {"heads": 20, "q_len": 2, "batch": 3, "kv_len": 900, "page_size": 64},
    "topk_indices": {"tokens": 3, "kv_len": 40_001, "k": 512},
    "sparse_mla": {"heads": 20, "tokens": 3, "k": 500},
    "sparse_gqa": {"heads": 24, "kv_heads": 2, "batch": 2, "q_len": 14, "k": 211},
    "qsa_scores": {"heads": 3, "q_len": 1, "batch": 3, "kv_len": 3000, "head_dim": 128},
    "mla_prefill": {"heads": 3, "batch": 3, "q_len": 420, "kv_len": 500, "tokens": 800},
    "fp8_block_gemm": {"m": 260, "n": 208, "k": 4112},
}


def run(op, folder, form):
    inputs, expected = gate.pose(problem(op), SHAPES[op] | form, "cpu")
    outputs = problem(op).outputs(SHAPES[op] | form, "cuda")
    pinned(op, Path(folder))(**tree_map_only(torch.Tensor, torch.Tensor.cuda, inputs), **outputs)
    require_right(outputs, expected)


if __name__ == "__main__":
    for job in json.loads(sys.argv[1]):
        print(Path(job[1], "plan.py").read_text().splitlines()[0], job[2], flush=True)  # shown on a failure
        run(*job)
        if "gpu.sms" in Path(job[1], "plan.py").read_text() and job[0] != "topk_indices":  # which has no ring
            with on_two_sms():
                run(*job)
