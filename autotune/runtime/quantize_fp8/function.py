"""The public quantize_fp8: argument checks and the CPU reference."""

import functools
import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from ..arguments import ACTIVATIONS, DTYPE_NAMES, require_optional_tensors, require_tensors
from ..cache.checks import FP8_CACHES
from ..cache.layout import GROUP
from ..cache.scaled import E4M3, quantized
from ..dispatch import Dispatcher, Memo
from ..library import register
from ..plans import Run
from ..tensors import layouts, only_if_apart, require_no_self_overlap, require_tensor, rows_are_aligned, strides
from .signature import SIGNATURE, Call

__all__ = ["SIGNATURE", "define", "launcher"]

Quantize = Callable[..., tuple[Tensor, Tensor]]

SCHEMA = "(Tensor x, bool ue8m0, Tensor(a!) out, Tensor(b!) scales)"


def reference(ue8m0: bool, x: Tensor, out: Tensor, scales: Tensor) -> None:
    codes, found = quantized(x, ue8m0)
    out.view(torch.uint8).copy_(codes.view(torch.uint8))
    scales.detach().copy_(found)


def scales_shape(x: Tensor) -> tuple[int, ...]:
    if not x.dim():
        raise ValueError("x must have at least 1 dimension, [..., K], but it is a scalar")
    return (*x.shape[:-1], (x.shape[-1] + GROUP - 1) // GROUP)


def outputs_for(x: Tensor, out: Tensor | None, scales: Tensor | None) -> tuple[Tensor, Tensor]:
    return (
        x.new_empty(x.shape, dtype=E4M3) if out is None else out,
        x.new_empty(scales_shape(x), dtype=torch.float32) if scales is None else scales,
    )


def has_one_row_stride(tensor: Tensor) -> bool:
    """Whether its leading dimensions can be viewed as one."""
    leading = [(size, step) for size, step in zip(tensor.shape[:-1], tensor.stride(), strict=False) if size > 1]
    return all(outer[1] == inner[0] * inner[1] for outer, inner in itertools.pairwise(leading))


def launcher(dispatcher: Dispatcher) -> Quantize:
    """The eager call. Everything that `key` determines is checked and bound once."""
    memo = Memo()

    def bind_rows(ue8m0: bool, x: Tensor, out: Tensor, scales: Tensor) -> Run:
        """A tensor whose rows no one stride leads through is stood in for by a contiguous one."""
        strided = [has_one_row_stride(tensor) for tensor in (x, out, scales)]

        def as_rows(*tensors: Tensor) -> list[Tensor]:
            return [t if kept else t.detach().contiguous() for t, kept in zip(tensors, strided, strict=True)]

        rows = [tensor.view(-1, tensor.shape[-1]) for tensor in as_rows(x, out, scales)]
        aligned, steps = all(map(rows_are_aligned, rows[:2])), (strides(matrix)[0] for matrix in rows)
        call = Call(len(rows[0]), x.shape[-1], DTYPE_NAMES[x.dtype], ue8m0, aligned, *steps)
        run = dispatcher.bind(call, x.get_device())

        def run_through_copies(*given: Tensor) -> None:
            run(*(copies := as_rows(*given)))
            for output, copy in zip(given[1:], copies[1:], strict=True):
                if copy is not output:
                    output.detach().copy_(copy)

        return run if all(strided) else run_through_copies

    def bind(x: Tensor, ue8m0: bool, out: Tensor | None, scales: Tensor | None) -> Run:
        given = [name for name, tensor in (("out", out), ("scales", scales)) if tensor is not None]
        require_tensor("x", x, ACTIVATIONS, x.device, x.shape)
        out, scales = outputs_for(x, out, scales)
        require_tensor("out", out, FP8_CACHES, x.device, x.shape)
        require_tensor("scales", scales, [torch.float32], x.device, scales_shape(x))
        require_no_self_overlap("out", out)
        require_no_self_overlap("scales", scales)
        if not x.numel():
            return lambda *_: None
        run = bind_rows(ue8m0, x, out, scales) if x.is_cuda else functools.partial(reference, ue8m0)
        return only_if_apart(run, {"x": x, "out": out, "scales": scales}, given)

    def launch(
        x: Tensor, ue8m0: bool = False, out: Tensor | None = None, scales: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        key = layouts(x, out, scales), bool(ue8m0)
        run = memo.runs.get(key) or memo.remember(key, bind(x, bool(ue8m0), out, scales))
        out, scales = outputs_for(x, out, scales)
        run(x, out, scales)
        return out, scales

    return launch


def define(dispatcher: Dispatcher) -> Quantize:
    launch = launcher(dispatcher)
    operator = register("quantize_fp8", SCHEMA, launch)

    def quantize_fp8(
        x: Tensor, *, ue8m0: bool = False, out: Tensor | None = None, scales: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Gives x [..., K] as e4m3 codes, and the float32 scales [..., ceil(K / 128)] that they are multiplied by.

        A scale is max(amax, 1e-4) / 448 over its 128 channels. With `ue8m0` it is raised to a power of two.
        """
        require_tensors(x=x)
        require_optional_tensors(out=out, scales=scales)
        if not torch.compiler.is_compiling():
            return launch(x, ue8m0, out, scales)
        out, scales = outputs_for(x, out, scales)
        operator(x.detach(), ue8m0, out, scales)
        return out, scales

    return quantize_fp8
