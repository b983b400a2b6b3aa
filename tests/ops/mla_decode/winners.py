"""Runs kernel folders on small inputs, for compute-sanitizer to watch: `python -m tests.ops.mla_decode.winners JOBS`.

JOBS is JSON: [[folder, shape], ...]. Inputs are made and results checked on the CPU, so that few other kernels run.
"""

import json
import sys
from pathlib import Path

import torch

from autotune.measure.pinned import pinned
from tests.ops.mla_decode.known import counting
from tests.sanitizer import on_two_sms

LENGTHS = [333, 0, 65]
EVEN_LENGTHS = [500] * 3


def run(folder, shape, lengths):
    sizes = {"heads": shape["heads"], "q_len": shape["q_len"], "page_size": shape["page_size"]}
    case = counting(lengths[: shape["batch"]], shape, "cpu", bound=shape["kv_len"], **sizes)
    inputs = {name: value.cuda() if torch.is_tensor(value) else value for name, value in case.inputs.items()}
    out, lse = pinned("mla_decode", Path(folder))(**inputs)
    case.check(out.cpu(), lse.cpu(), folder)


if __name__ == "__main__":
    for job in json.loads(sys.argv[1]):
        run(*job, LENGTHS)
        with on_two_sms():
            run(*job, EVEN_LENGTHS)
