"""Runs kernel folders on small inputs, for compute-sanitizer to watch: `python -m tests.mla_decode.winners JOBS`.

JOBS is JSON: [[folder, shape], ...]. Inputs are made and results checked on the CPU, so that few other kernels run.
"""

import json
import sys
from pathlib import Path
from unittest import mock

import torch

from autotune.measure.pinned import pinned
from autotune.runtime import launcher
from tests.mla_decode.known import counting

LENGTHS = [333, 0, 65]
EVEN_LENGTHS, FEW_SMS = [500] * 3, 2  # so few blocks that each goes round its ring


def run(folder, shape, lengths):
    sizes = {"heads": shape["heads"], "q_len": shape["q_len"], "page_size": shape["page_size"]}
    case = counting(lengths[: shape["batch"]], shape, "cpu", bound=shape["kv_len"], **sizes)
    inputs = {name: value.cuda() if torch.is_tensor(value) else value for name, value in case.inputs.items()}
    out, lse = pinned("mla_decode", Path(folder))(**inputs)
    case.check(out.cpu(), lse.cpu(), folder)


if __name__ == "__main__":
    for job in json.loads(sys.argv[1]):
        run(*job, LENGTHS)
        with mock.patch.object(launcher, "describe_gpu", return_value=launcher.describe_gpu(0)._replace(sms=FEW_SMS)):
            run(*job, EVEN_LENGTHS)
