"""The public qkv_a_gemm: argument checks and the CPU reference."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ..arguments import ACTIVATIONS, ALIGNMENT, DTYPE_NAMES, is_aligned, require_matrix, require_tensors, row_stride
from ..dispatch import Dispatcher, Memo
from ..invariance import matmul
from ..library import register
from ..plans import Run
from ..tensors import only_if_apart, require_no_self_overlap
from .signature import SIGNATURE, Call
from .vendor import Vendor

__all__ = ["SIGNATURE", "define", "launcher"]

SCHEMA = "(Tensor x, Tensor weight, Tensor(a!) out, bool static_weight, bool batch_invariant)"


def reference(x: Tensor, weight: Tensor, out: Tensor, batch_invariant: bool = False) -> None:
    with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
        out.copy_(matmul(x.float(), weight.float().T, batch_invariant))


def check_arguments(x: Tensor, weight: Tensor, out: Tensor | None) -> None:
    require_matrix("x", x, ACTIVATIONS, x.device)
    if weight.dim() == 2 and x.shape[1] != weight.shape[1]:
        raise ValueError(
            f"weight must be [N, {x.shape[1]}] to match x, as nn.Linear keeps it, but its shape is {list(weight.shape)}"
        )
    require_matrix("weight", weight, [x.dtype], x.device)
    if out is not None:
        require_matrix("out", out, [x.dtype], x.device)
        if out.shape != (len(x), len(weight)):
            raise ValueError(f"out must be [{len(x)}, {len(weight)}], but its shape is {list(out.shape)}")
        require_no_self_overlap("out", out)


def describe_call(x: Tensor, weight: Tensor, out: Tensor, static_weight: bool) -> Call:
    tensors = x, weight, out
    x_stride, weight_stride, out_stride = map(row_stride, tensors)
    (m, k), n, aligned = x.shape, len(weight), all(map(is_aligned, tensors))
    return Call(m, n, k, DTYPE_NAMES[x.dtype], x_stride, weight_stride, out_stride, aligned, bool(static_weight))


def launcher(dispatcher: Dispatcher) -> Callable[..., Tensor]:
    """The eager call. Everything that `layout` determines is checked and bound once."""
    memo = Memo()

    def bind(x: Tensor, weight: Tensor, out: Tensor | None, static_weight: bool, batch_invariant: bool) -> Run:
        check_arguments(x, weight, out)
        run: Run = functools.partial(reference, batch_invariant=batch_invariant)
        if x.is_cuda and x.numel() and weight.numel():  # with a size of 0 there is nothing to multiply
            result = x.new_empty(len(x), len(weight)) if out is None else out
            call, index = describe_call(x, weight, result, static_weight), x.get_device()
            run = dispatcher.bind(call, index, Vendor(call, index).run, batch_invariant)
        return only_if_apart(run, {"x": x, "weight": weight, "out": out}, ["out"])

    def launch(
        x: Tensor, weight: Tensor, out: Tensor | None = None, static_weight: bool = False, batch_invariant: bool = False
    ) -> Tensor:
        x_shape, weight_shape = x.shape, weight.shape
        layout = (
            type(x), x_shape, x.stride(), x.dtype, x.device,
            type(weight), weight_shape, weight.stride(), weight.dtype, weight.device,
            (x.data_ptr() | weight.data_ptr()) % ALIGNMENT, static_weight, batch_invariant,
            out is None or (type(out), out.shape, out.stride(), out.dtype, out.device, out.data_ptr() % ALIGNMENT),
        )  # fmt: skip
        run = memo.runs.get(layout) or memo.remember(layout, bind(x, weight, out, static_weight, batch_invariant))
        if out is None:
            out = x.new_empty(x_shape[0], weight_shape[0])
        run(x, weight, out)
        return out

    return launch


def define(dispatcher: Dispatcher) -> Callable[..., Tensor]:
    launch = launcher(dispatcher)
    operator = register("qkv_a_gemm", SCHEMA, launch)

    def qkv_a_gemm(
        x: Tensor,
        weight: Tensor,
        *,
        out: Tensor | None = None,
        static_weight: bool = False,
        batch_invariant: bool = False,
    ) -> Tensor:
        """x[M, K] @ weight[N, K].T in bf16 or fp16, summed in float32. It records no gradient.

        `static_weight=True` promises that no earlier kernel is still writing the weight, so reading it may start early.
        With `batch_invariant=True`, a row's bits do not depend on the other rows or on their number.
        """
        if not (isinstance(x, Tensor) and isinstance(weight, Tensor) and (out is None or isinstance(out, Tensor))):
            require_tensors(x=x, weight=weight, out=out)
        if not torch.compiler.is_compiling():
            return launch(x, weight, out, static_weight, batch_invariant)
        out = x.new_empty(x.shape[0], weight.shape[0]) if out is None else out
        operator(x.detach(), weight.detach(), out, static_weight, batch_invariant)
        return out

    return qkv_a_gemm
