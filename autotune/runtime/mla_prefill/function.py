"""The public mla_prefill."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..arguments import checked_size, require_optional_tensors, require_tensors
from ..attention.rows import Pair, check_outputs, outputs_for, pair_parts
from ..cache.checks import checked_scale, operator_scale, scale_parts
from ..dispatch import Dispatcher, Memo
from ..library import register
from ..plans import Run
from ..tensors import layouts, only_if_apart
from . import checks
from .reference import reference, without_keys
from .signature import SIGNATURE

__all__ = ["SIGNATURE", "define", "launcher"]

Attend = Callable[..., tuple[Tensor, Tensor]]
Scale = float | Tensor | None

SCHEMA = (
    "(Tensor q, Tensor k, Tensor? k_rope, Tensor v, Tensor cu_seqlens_q, Tensor cu_seqlens_k, SymInt max_seqlen_q, "
    "float softmax_scale, bool causal, Tensor? q_scale, float? q_factor, Tensor? k_scale, float? k_factor, "
    "Tensor? v_scale, float? v_factor, Tensor(a!) out, Tensor(b!) lse)"
)
KEY_PARTS = "each head's own channels and the RoPE ones that all share"


def _outputs(q: Tensor, v: Tensor, out: Tensor | None, lse: Tensor | None) -> tuple[Tensor, Tensor]:
    return outputs_for(q, out, lse, v.shape[-1], checks.output_dtype(q))


def launcher(dispatcher: Dispatcher) -> Attend:
    """The eager call. Everything that `key` determines is checked and bound once."""
    memo = Memo()

    def bind(
        inputs: tuple[Any, ...], scales: tuple[Scale, ...], out: Tensor | None, lse: Tensor | None,
        q_len: int, causal: bool,
    ) -> Run:  # fmt: skip
        checks.check_inputs(*inputs)
        q, k, k_rope, v, cu_seqlens_q, _ = inputs
        checks.check_scales(q, scales)
        outputs = _outputs(q, v, out, lse)
        check_outputs(q, *outputs, v.shape[2], checks.output_dtype(q))
        run: Run = without_keys if q.is_cuda else functools.partial(reference, causal)
        if not outputs[1].numel():
            return lambda *_: None
        if q.is_cuda and len(k) and len(cu_seqlens_q) > 1:
            call = checks.describe_call(q, k, k_rope, v, cu_seqlens_q, scales, *outputs, q_len, causal)
            run = dispatcher.bind(call, q.get_device())
        tensors = *inputs, *(scale if isinstance(scale, Tensor) else None for scale in scales), *outputs
        given = [name for name, tensor in (("out", out), ("lse", lse)) if tensor is not None]
        return only_if_apart(run, dict(zip(SIGNATURE.tensors, tensors, strict=True)), given)

    def launch(
        q: Tensor, k: Pair, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int,
        softmax_scale: float, causal: bool = True, q_scale: Scale = None, k_scale: Scale = None, v_scale: Scale = None,
        out: Tensor | None = None, lse: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        k, k_rope = pair_parts("k", k, KEY_PARTS)
        inputs, scales = (q, k, k_rope, v, cu_seqlens_q, cu_seqlens_k), (q_scale, k_scale, v_scale)
        on_device, (q_factor, k_factor, v_factor) = zip(*map(scale_parts, scales, checks.SCALES), strict=True)
        score_scale = checked_scale("softmax_scale", softmax_scale) * q_factor * k_factor
        score_scale = checked_scale("softmax_scale * q_scale * k_scale", score_scale)
        options = checked_size("max_seqlen_q", max_seqlen_q), bool(causal)
        key = layouts(*inputs, *on_device, out, lse), q_scale is None, k_scale is None, v_scale is None, options
        run = memo.runs.get(key) or memo.remember(key, bind(inputs, scales, out, lse, *options))
        outputs = _outputs(q, v, out, lse)
        run(q, k, k if k_rope is None else k_rope, *inputs[3:], *on_device, *outputs, score_scale, v_factor)
        return outputs

    return launch


def define(dispatcher: Dispatcher) -> Attend:
    launch = launcher(dispatcher)

    def launch_flat(q: Tensor, k: Tensor, k_rope: Tensor | None, *rest: Any) -> None:
        scales = (rest[i + 1] if rest[i] is None else rest[i] for i in (6, 8, 10))
        launch(q, k if k_rope is None else (k, k_rope), *rest[:6], *scales, *rest[12:])

    operator = register("mla_prefill", SCHEMA, launch_flat)

    def mla_prefill(
        q: Tensor,
        k: Pair,
        v: Tensor,
        cu_seqlens_q: Tensor,
        cu_seqlens_k: Tensor,
        *,
        max_seqlen_q: int,
        softmax_scale: float,
        causal: bool = True,
        q_scale: Scale = None,
        k_scale: Scale = None,
        v_scale: Scale = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Attends packed q [Tq, H, D] to k [Tk, H, D] and v [Tk, H, Dv]. Gives out [Tq, H, Dv] and lse [Tq, H].

        `k` may be the pair of [Tk, H, D - 64] and the shared [Tk, 64]. The causal mask aligns to each sequence's end.
        `max_seqlen_q` only picks the kernel. e4m3 inputs need the three scales, and give bf16. A row that sees no key
        gives 0 and -inf, and one that is in no sequence is not written. No gradient is recorded.
        """
        require_tensors(q=q, v=v, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
        require_optional_tensors(out=out, lse=lse)
        common = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, softmax_scale, causal
        if not torch.compiler.is_compiling():
            return launch(q, k, v, *common, q_scale, k_scale, v_scale, out, lse)
        k, k_rope = pair_parts("k", k, KEY_PARTS)
        outputs = _outputs(q, v, out, lse)
        scales = [operator_scale(scale) for scale in (q_scale, k_scale, v_scale)]
        inputs = q.detach(), k.detach(), None if k_rope is None else k_rope.detach(), v.detach()
        operator(*inputs, *common, *scales[0], *scales[1], *scales[2], *outputs)
        return outputs

    return mla_prefill
