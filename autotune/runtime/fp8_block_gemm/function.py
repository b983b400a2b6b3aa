"""The public fp8_block_gemm: argument checks, and the way to a kernel or to the CPU reference."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ..arguments import (
    ACTIVATIONS,
    DTYPE_NAMES,
    is_aligned,
    require_optional_tensors,
    require_tensors,
    row_stride,
)
from ..cache.checks import FP8_CACHES
from ..cache.layout import GROUP
from ..dispatch import Dispatcher, Memo
from ..library import register
from ..plans import Run
from ..tensors import layouts, only_if_apart, require_no_self_overlap, require_tensor, strides
from .reference import default_dtype, reference
from .signature import SIGNATURE, Call

__all__ = ["SIGNATURE", "define", "launcher"]

SCHEMA = (
    "(Tensor x, Tensor weight, Tensor weight_scale, Tensor? x_scale, bool ue8m0, bool static_weight, Tensor(a!) out, "
    "bool batch_invariant)"
)


def output_for(x: Tensor, weight: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0], dtype=default_dtype(x))


def check_inputs(x: Tensor, weight: Tensor, weight_scale: Tensor, x_scale: Tensor | None) -> None:
    require_tensor("x", x, (*ACTIVATIONS, *FP8_CACHES), x.device, ("M", "K"))
    require_tensor("weight", weight, FP8_CACHES, x.device, ("N", x.shape[1]))
    row_blocks, blocks = (-(-size // GROUP) for size in weight.shape)
    require_tensor("weight_scale", weight_scale, [torch.float32], x.device, (row_blocks, blocks), any_strides=True)
    if x.dtype in ACTIVATIONS:
        if x_scale is not None:
            raise ValueError(f"x_scale is only for an e4m3 x, but x is {x.dtype}. Leave it out.")
    elif x_scale is None:
        raise ValueError("an e4m3 x needs x_scale. Pass the scales that quantize_fp8 gave with it.")
    else:
        require_tensor("x_scale", x_scale, [torch.float32], x.device, (len(x), blocks), any_strides=True)


def describe_call(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    x_scale: Tensor | None,
    out: Tensor,
    ue8m0: bool,
    static_weight: bool,
) -> Call:
    matrices = x, weight, out
    return Call._make((
        len(x), *weight.shape, DTYPE_NAMES[out.dtype], DTYPE_NAMES[x.dtype], x.itemsize,
        all(map(is_aligned, matrices)), ue8m0, static_weight, *map(row_stride, matrices),
        *((0, 0) if x_scale is None else strides(x_scale)), *strides(weight_scale),
    ))  # fmt: skip


def launcher(dispatcher: Dispatcher) -> Callable[..., Tensor]:
    """The eager call. Everything that `key` determines is checked and bound once."""
    memo = Memo()

    def bind(
        x: Tensor,
        weight: Tensor,
        weight_scale: Tensor,
        x_scale: Tensor | None,
        out: Tensor | None,
        ue8m0: bool,
        static_weight: bool,
        batch_invariant: bool,
    ) -> Run:
        check_inputs(x, weight, weight_scale, x_scale)
        result = output_for(x, weight) if out is None else out
        require_tensor("out", result, [x.dtype] if x_scale is None else ACTIVATIONS, x.device, (len(x), len(weight)))
        require_no_self_overlap("out", result)
        run: Run = functools.partial(reference, ue8m0, batch_invariant=batch_invariant)
        if x.is_cuda and x.numel() and weight.numel():  # with a size of 0 there is nothing to multiply
            call = describe_call(x, weight, weight_scale, x_scale, result, ue8m0, static_weight)
            run = dispatcher.bind(call, x.get_device(), batch_invariant=batch_invariant)
        tensors = dict(zip(SIGNATURE.tensors, (x, weight, weight_scale, x_scale, out), strict=True))
        return only_if_apart(run, tensors, ["out"])

    def launch(
        x: Tensor,
        weight: Tensor,
        weight_scale: Tensor,
        x_scale: Tensor | None = None,
        ue8m0: bool = False,
        static_weight: bool = False,
        out: Tensor | None = None,
        batch_invariant: bool = False,
    ) -> Tensor:
        inputs, options = (x, weight, weight_scale, x_scale), (bool(ue8m0), bool(static_weight), bool(batch_invariant))
        key = layouts(*inputs, out), options
        run = memo.runs.get(key) or memo.remember(key, bind(*inputs, out, *options))
        out = output_for(x, weight) if out is None else out
        run(*inputs, out)
        return out

    return launch


def define(dispatcher: Dispatcher) -> Callable[..., Tensor]:
    launch = launcher(dispatcher)
    operator = register("fp8_block_gemm", SCHEMA, launch)

    def fp8_block_gemm(
        x: Tensor,
        weight: Tensor,
        weight_scale: Tensor,
        *,
        x_scale: Tensor | None = None,
        ue8m0: bool = False,
        static_weight: bool = False,
        batch_invariant: bool = False,
        out: Tensor | None = None,
    ) -> Tensor:
        """x[M, K] @ weight[N, K].T, for an e4m3 weight times float32 weight_scale [ceil(N / 128), ceil(K / 128)].

        A 16-bit x is first rounded as `quantize_fp8(x, ue8m0=ue8m0)` rounds it, and the result has its dtype. An e4m3
        x comes with x_scale [M, ceil(K / 128)], and gives bf16 unless `out` is fp16. It records no gradient.

        `static_weight=True` promises that no earlier kernel is still writing the weight, so reading it may start early.
        With `batch_invariant=True`, a row's bits do not depend on the other rows or on their number.
        """
        require_tensors(x=x, weight=weight, weight_scale=weight_scale)
        require_optional_tensors(x_scale=x_scale, out=out)
        if not torch.compiler.is_compiling():
            return launch(x, weight, weight_scale, x_scale, ue8m0, static_weight, out, batch_invariant)
        out = output_for(x, weight) if out is None else out
        scales = weight_scale.detach(), None if x_scale is None else x_scale.detach()
        operator(x.detach(), weight.detach(), *scales, ue8m0, static_weight, out, batch_invariant)
        return out

    return fp8_block_gemm
