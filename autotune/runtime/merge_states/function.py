"""The public merge_states: argument checks and the CPU reference."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..arguments import ACTIVATIONS, DTYPE_NAMES, require_optional_tensors, require_tensors
from ..attention.rows import check_outputs, outputs_for
from ..dispatch import Dispatcher, Memo
from ..library import register
from ..plans import Run
from ..tensors import layouts, overlap_check, require_tensor, rows_are_aligned, strides
from .signature import SIGNATURE, Call

__all__ = ["SIGNATURE", "define", "launcher"]

Merge = Callable[..., tuple[Tensor, Tensor]]

SCHEMA = "(Tensor out_a, Tensor lse_a, Tensor out_b, Tensor lse_b, Tensor(a!) out, Tensor(b!) lse)"
LEADING = 3  # dimensions that one launch walks


def reference(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, out: Tensor, lse: Tensor) -> None:
    with torch.no_grad(), torch.autocast(out.device.type, enabled=False):
        logs = torch.stack([lse_a, lse_b])
        empty = logs.isinf()
        logs.masked_fill_(empty, -torch.inf)
        terms = logs.softmax(0)[..., None] * torch.stack([out_a, out_b])
        out.copy_(terms.masked_fill_(empty[..., None], 0).sum(0))
        lse.copy_(logs.logsumexp(0))


def check_inputs(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> None:
    if not out_a.dim():
        raise ValueError("out_a must have at least 1 dimension, [..., width], but it is a scalar")
    require_tensor("out_a", out_a, ACTIVATIONS, out_a.device, out_a.shape)
    require_tensor("out_b", out_b, [out_a.dtype], out_a.device, out_a.shape)
    for name, lse in (("lse_a", lse_a), ("lse_b", lse_b)):
        require_tensor(name, lse, [torch.float32], out_a.device, out_a.shape[:-1], any_strides=True)


def bind_rows(dispatcher: Dispatcher, *tensors: Tensor) -> Run:
    """Takes the plan's tensors. Further leading dimensions cost a launch for each of their entries."""
    out = tensors[4]
    if out.dim() > LEADING + 1:
        runs = [bind_rows(dispatcher, *parts) for parts in zip(*tensors, strict=True)]

        def run_in_parts(*given: Tensor) -> None:
            for run, *parts in zip(runs, *given, strict=True):
                run(*parts)

        return run_in_parts
    padded = [tensor[(None,) * (LEADING + 1 - out.dim())] for tensor in tensors]
    steps = (step for tensor in padded for step in strides(tensor)[:LEADING])
    call = Call._make((*padded[0].shape, DTYPE_NAMES[out.dtype], all(map(rows_are_aligned, padded[::2])), *steps))
    return dispatcher.bind(call, out.get_device())


def in_place_or_apart(run: Run, *tensors: Tensor) -> Run:
    """An output may be one of the parts itself, but may share memory with nothing else."""
    names = list(SIGNATURE.tensors)
    same_rows = {i for i in range(4) if strides(tensors[i]) == strides(tensors[4 + i % 2])}
    checks: dict[tuple[int, ...], Callable[..., None]] = {}

    def run_if_safe(*given: Tensor) -> None:
        replaced = tuple(i for i in same_rows if given[i].data_ptr() == given[4 + i % 2].data_ptr())
        if replaced not in checks:
            others = {name: None if i in replaced else given[i] for i, name in enumerate(names)}
            checks[replaced] = overlap_check(others, ["out", "lse"])
        checks[replaced](*given)
        run(*given)

    return run_if_safe


def _outputs(out_a: Tensor, out: Tensor | None, lse: Tensor | None) -> tuple[Tensor, Tensor]:
    return outputs_for(out_a, out, lse, out_a.shape[-1])


def launcher(dispatcher: Dispatcher) -> Merge:
    """The eager call. Everything that `key` determines is checked and bound once."""
    memo = Memo()

    def bind(parts: tuple[Tensor, Tensor, Tensor, Tensor], out: Tensor | None, lse: Tensor | None) -> Run:
        check_inputs(*parts)
        out_a, outputs = parts[0], _outputs(parts[0], out, lse)
        check_outputs(out_a, *outputs, out_a.shape[-1])
        run = bind_rows(dispatcher, *parts, *outputs) if out_a.is_cuda and out_a.numel() else reference
        return run if out is None and lse is None else in_place_or_apart(run, *parts, *outputs)

    def launch(
        out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, out: Tensor | None = None, lse: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        parts = out_a, lse_a, out_b, lse_b
        key = layouts(*parts, out, lse)
        run = memo.runs.get(key) or memo.remember(key, bind(parts, out, lse))
        outputs = _outputs(out_a, out, lse)
        run(*parts, *outputs)
        return outputs

    return launch


def define(dispatcher: Dispatcher) -> Merge:
    launch = launcher(dispatcher)
    operator = register("merge_states", SCHEMA, launch)

    def merge_states(
        out_a: Tensor,
        lse_a: Tensor,
        out_b: Tensor,
        lse_b: Tensor,
        *,
        out: Tensor | None = None,
        lse: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Gives the attention over both sets of keys, from each set's out [..., width] and lse [...].

        A part whose lse is infinite, of either sign, is empty, and its out may hold anything. Two empty parts give 0
        and -inf. `out` and `lse` may be those of either part.
        """
        require_tensors(out_a=out_a, lse_a=lse_a, out_b=out_b, lse_b=lse_b)
        require_optional_tensors(out=out, lse=lse)
        if not torch.compiler.is_compiling():
            return launch(out_a, lse_a, out_b, lse_b, out, lse)
        outputs = _outputs(out_a, out, lse)
        operator(out_a.detach(), lse_a.detach(), out_b.detach(), lse_b.detach(), *outputs)
        return outputs

    return merge_states
