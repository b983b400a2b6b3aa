"""The kernels in Triton's interpreter, which needs a process that has not imported Triton yet."""

import functools
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

import torch

from autotune.ops import operation
from autotune.runtime.reference.topk import reference
from tests.covering import space_of
from tests.kernels.interpreter import Interpreted


def run_case(case, folder):
    """In fp16, as the interpreter's bf16 product is wrong. Top-k, which has its own tests, runs its reference."""
    dispatchers = {"topk_indices": SimpleNamespace(bind=lambda call, _: functools.partial(reference, call.page_size))}
    kernels = SimpleNamespace(__name__="autotune")
    for op in ("qsa_compress", "qsa_scores", "qsa_select"):
        dispatchers[op] = Interpreted(folder)
        dispatchers[op].space = space_of(op)
        used = (dispatchers[name] for name in (op, *operation(op).signature.calls))
        setattr(kernels, op, import_module(f"autotune.runtime.{op}.function").launcher(*used))
    with mock.patch.object(torch.Tensor, "is_cuda", True):
        case(kernels, "cpu", torch.float16)
