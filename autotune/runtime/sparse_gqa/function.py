"""The public sparse_gqa."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..arguments import ACTIVATIONS, DTYPE_NAMES, require_optional_tensors, require_tensors
from ..attention.rows import check_outputs, outputs_for
from ..cache.checks import checked_scale
from ..dispatch import Dispatcher, Memo
from ..gqa.caches import check_caches, check_scales
from ..library import register
from ..plans import Run
from ..selection import NotTunedError
from ..signature import MAX_POSITIONS
from ..tensors import layouts, only_if_apart, require_tensor, rows_are_aligned, strides
from .reference import reference
from .signature import HEAD_DIMS, SIGNATURE, Call

__all__ = ["SIGNATURE", "define", "launcher"]

Attend = Callable[..., tuple[Tensor, Tensor]]

SCHEMA = (
    "(Tensor q, Tensor k_cache, Tensor v_cache, Tensor indices, float softmax_scale, "
    "Tensor? k_scale, Tensor? v_scale, Tensor? seq_lens, Tensor(a!) out, Tensor(b!) lse)"
)


def check_inputs(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, indices: Tensor,
    k_scale: Tensor | None, v_scale: Tensor | None, seq_lens: Tensor | None,
) -> None:  # fmt: skip
    require_tensor("q", q, ACTIVATIONS, q.device, ("batch", "q_len", "heads", "head_dim"))
    check_caches(k_cache, v_cache, (q.dtype, torch.int8), q)
    if not k_cache.shape[1] or q.shape[2] % k_cache.shape[1]:
        raise ValueError(
            f"the {k_cache.shape[1]} KV heads of k_cache must divide the {q.shape[2]} heads of q. "
            "A cache is [batch, kv_heads, capacity, head_dim], and q is [batch, q_len, heads, head_dim]."
        )
    require_tensor("indices", indices, [torch.int32], q.device, (*q.shape[:2], "k"))
    check_scales(k_cache, k_scale=k_scale, v_scale=v_scale)
    if seq_lens is not None:
        require_tensor("seq_lens", seq_lens, [torch.int32], q.device, (len(q),))


def describe_call(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, indices: Tensor,
    k_scale: Tensor | None, v_scale: Tensor | None, seq_lens: Tensor | None, out: Tensor, lse: Tensor,
) -> Call:  # fmt: skip
    (batch, q_len, heads, head_dim), (_, kv_heads, capacity, _) = q.shape, k_cache.shape
    if head_dim not in HEAD_DIMS:
        raise NotTunedError(
            f"sparse_gqa has GPU kernels for head sizes {', '.join(map(str, sorted(HEAD_DIMS)))}, but that of q is "
            f"{head_dim}. Pad q and the caches with zeros up to one of those."
        )
    aligned = all(rows_are_aligned(one) for one in (q, k_cache, v_cache, k_scale, v_scale, out) if one is not None)
    return Call._make((
        heads, kv_heads, batch, q_len, heads // kv_heads, batch * kv_heads, indices.shape[2],
        min(capacity, MAX_POSITIONS), head_dim, DTYPE_NAMES[q.dtype], DTYPE_NAMES[k_cache.dtype], k_cache.itemsize,
        aligned, seq_lens is not None,
        *strides(q)[:3], *strides(k_cache)[:3], *strides(v_cache)[:3], *strides(indices)[:2],
        *(0 if scale is None else strides(scale)[0] for scale in (k_scale, v_scale)), *strides(out)[:3], *strides(lse),
    ))  # fmt: skip


def _outputs(q: Tensor, out: Tensor | None, lse: Tensor | None) -> tuple[Tensor, Tensor]:
    return outputs_for(q, out, lse, q.shape[-1])


def launcher(dispatcher: Dispatcher) -> Attend:
    """The eager call. Everything that `key` determines is checked and bound once."""
    memo = Memo()

    def bind(*given: Any) -> Run:
        *inputs, out, lse = given
        check_inputs(*inputs)
        q, k_cache, _, indices = inputs[:4]
        out, lse = _outputs(q, out, lse)
        check_outputs(q, out, lse, q.shape[3])
        run: Run = reference
        if q.is_cuda and q.numel() and k_cache.numel() and indices.numel():
            run = dispatcher.bind(describe_call(*[*inputs, out, lse]), q.get_device())
        return only_if_apart(run, dict(zip(SIGNATURE.tensors, given, strict=True)), ["out", "lse"])

    def launch(
        q: Tensor, k_cache: Tensor, v_cache: Tensor, indices: Tensor, softmax_scale: float,
        k_scale: Tensor | None = None, v_scale: Tensor | None = None, seq_lens: Tensor | None = None,
        out: Tensor | None = None, lse: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        softmax_scale = checked_scale("softmax_scale", softmax_scale)
        inputs = q, k_cache, v_cache, indices, k_scale, v_scale, seq_lens
        key = layouts(*inputs, out, lse)
        run = memo.runs.get(key) or memo.remember(key, bind(*inputs, out, lse))
        outputs = _outputs(q, out, lse)
        run(*inputs, *outputs, softmax_scale)
        return outputs

    return launch


def define(dispatcher: Dispatcher) -> Attend:
    launch = launcher(dispatcher)
    operator = register("sparse_gqa", SCHEMA, launch)

    def sparse_gqa(
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        indices: Tensor,
        *,
        softmax_scale: float,
        k_scale: Tensor | None = None,
        v_scale: Tensor | None = None,
        seq_lens: Tensor | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Attends q [B, S, H, D] to the positions that indices [B, S, n] lists. Gives out [B, S, H, D], lse [B, S, H].

        The caches are [B, KVH, capacity, D]: in q's dtype, or int8 with float32 scales [KVH, D]. An index outside the
        cache is padding, and with `seq_lens` so is one past the token's own position, which is length - S + s. A
        repeated index counts twice. A row with no key gives 0 and -inf.
        """
        require_tensors(q=q, k_cache=k_cache, v_cache=v_cache, indices=indices)
        require_optional_tensors(k_scale=k_scale, v_scale=v_scale, seq_lens=seq_lens, out=out, lse=lse)
        if not torch.compiler.is_compiling():
            return launch(q, k_cache, v_cache, indices, softmax_scale, k_scale, v_scale, seq_lens, out, lse)
        outputs = _outputs(q, out, lse)
        scales = [None if scale is None else scale.detach() for scale in (k_scale, v_scale)]
        operator(q.detach(), k_cache.detach(), v_cache.detach(), indices, softmax_scale, *scales, seq_lens, *outputs)
        return outputs

    return sparse_gqa
