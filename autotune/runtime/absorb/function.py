"""The absorb products behind their public names: argument checks, the CPU reference and the cuBLAS call."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ..arguments import ACTIVATIONS, DTYPE_NAMES, require_tensors
from ..dispatch import Dispatcher, Memo
from ..invariance import matmul
from ..library import register
from ..plans import Run
from ..tensors import layout, only_if_apart, require_no_self_overlap, require_tensor, rows_are_aligned, strides
from .signature import LAYOUTS, Call, Product

Multiply = Callable[[Tensor, Tensor, Tensor | None, bool], Tensor]


def reference(x: Tensor, weight: Tensor, out: Tensor, batch_invariant: bool = False) -> None:
    with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
        out.copy_(matmul(x.transpose(0, 1).float(), weight.float(), batch_invariant).transpose(0, 1))


def vendor(x: Tensor, weight: Tensor, out: Tensor) -> None:
    """cuBLAS takes all of these views as they are, so nothing is copied."""
    if x.requires_grad or weight.requires_grad or out.requires_grad:
        x, weight, out = x.detach(), weight.detach(), out.detach()
    torch.bmm(x.transpose(0, 1), weight, out=out.transpose(0, 1))


def check_arguments(product: Product, x: Tensor, weight: Tensor, out: Tensor | None) -> None:
    require_tensor(product.x, x, ACTIVATIONS, x.device, ("T", "H", "K"))
    tokens, heads, k = x.shape
    require_tensor(product.weight, weight, [x.dtype], x.device, (heads, k, "N"), any_strides=True)
    if weight.numel() and 1 not in (strides(weight)[-1], strides(weight.mT)[-1]):
        raise ValueError(
            f"one of the last two dimensions of {product.weight} must be contiguous, but its strides are "
            f"{weight.stride()}. Pass {product.weight}.contiguous()."
        )
    if out is not None:
        require_tensor("out", out, [x.dtype], x.device, (tokens, heads, weight.shape[2]))
        require_no_self_overlap("out", out)


def describe_call(x: Tensor, weight: Tensor, out: Tensor) -> Call:
    (tokens, heads, k), n, k_major = x.shape, weight.shape[2], int(strides(weight)[-1] != 1)
    tensors = x, weight.mT if k_major else weight, out
    of_x, of_weight, of_out = ((outer, middle) for outer, middle, _ in map(strides, tensors))
    form, aligned = (LAYOUTS[k_major], DTYPE_NAMES[x.dtype], k_major), all(map(rows_are_aligned, tensors))
    return Call(heads, tokens, k, n, *form, *of_x, *of_weight, *of_out, aligned)


def output_for(x: Tensor, weight: Tensor) -> Tensor:
    return x.new_empty((*x.shape[:2], *weight.shape[2:]))


def eager(product: Product, dispatcher: Dispatcher) -> Multiply:
    """Everything that the tensors' layouts determine is checked and bound once."""
    memo = Memo()

    def bind(x: Tensor, weight: Tensor, out: Tensor | None, batch_invariant: bool) -> Run:
        check_arguments(product, x, weight, out)
        run: Run = functools.partial(reference, batch_invariant=batch_invariant)
        if x.is_cuda and x.numel() and weight.numel():  # with a size of 0 there is nothing to multiply
            call = describe_call(x, weight, output_for(x, weight) if out is None else out)
            run = dispatcher.bind(call, x.get_device(), vendor, batch_invariant)
        return only_if_apart(run, {product.x: x, product.weight: weight, "out": out}, ["out"])

    def launch(x: Tensor, weight: Tensor, out: Tensor | None, batch_invariant: bool) -> Tensor:
        key = layout(x), layout(weight), out is None or layout(out), batch_invariant
        run = memo.runs.get(key) or memo.remember(key, bind(x, weight, out, batch_invariant))
        out = output_for(x, weight) if out is None else out
        run(x, weight, out)
        return out

    return launch


def traceable(product: Product, dispatcher: Dispatcher) -> Multiply:
    launch = eager(product, dispatcher)
    schema = f"(Tensor {product.x}, Tensor {product.weight}, Tensor(a!) out, bool batch_invariant)"
    operator = register(product.name, schema, launch)

    def multiply(x: Tensor, weight: Tensor, out: Tensor | None, batch_invariant: bool) -> Tensor:
        if not (isinstance(x, Tensor) and isinstance(weight, Tensor) and (out is None or isinstance(out, Tensor))):
            require_tensors(**{product.x: x, product.weight: weight, "out": out})
        if not torch.compiler.is_compiling():
            return launch(x, weight, out, batch_invariant)
        out = output_for(x, weight) if out is None else out
        operator(x.detach(), weight.detach(), out, batch_invariant)
        return out

    return multiply
