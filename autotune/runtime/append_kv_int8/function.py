"""The public append_kv_int8: argument checks and the CPU reference."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..arguments import ACTIVATIONS, DTYPE_NAMES, require_tensors
from ..dispatch import Dispatcher, Memo
from ..gqa.caches import check_caches, check_scales, require_positive
from ..library import register
from ..plans import Run
from ..signature import MAX_POSITIONS
from ..tensors import layouts, only_if_apart, require_no_self_overlap, require_tensor, rows_are_aligned, strides
from .signature import LENGTHS, SIGNATURE, Call

__all__ = ["SIGNATURE", "define", "launcher"]

SCHEMA = "(Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor seq_lens, Tensor k_scale, Tensor v_scale)"


def reference(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, seq_lens: Tensor, k_scale: Tensor, v_scale: Tensor
) -> None:
    require_positive(k_scale=k_scale, v_scale=v_scale)
    LENGTHS.require_at_most(seq_lens, k_cache.shape[2])
    positions = seq_lens.long()[:, None] + torch.arange(-k.shape[1], 0, device=k.device)
    sequence, token = (positions >= 0).nonzero(as_tuple=True)
    for new, cache, scale in ((k, k_cache, k_scale), (v, v_cache, v_scale)):
        codes = (new.detach()[sequence, token].float() / scale.detach()).clamp_(-128, 127).nan_to_num_(0).round_()
        cache[sequence, :, positions[sequence, token]] = codes.to(torch.int8)


def check_arguments(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, seq_lens: Tensor, k_scale: Tensor, v_scale: Tensor
) -> None:
    require_tensor("k", k, ACTIVATIONS, k.device, ("batch", "q_len", "kv_heads", "head_dim"))
    require_tensor("v", v, [k.dtype], k.device, k.shape)
    check_caches(k_cache, v_cache, [torch.int8], k, k.shape[2])
    require_no_self_overlap("k_cache", k_cache)
    require_no_self_overlap("v_cache", v_cache)
    require_tensor("seq_lens", seq_lens, [torch.int32], k.device, (len(k),))
    check_scales(k_cache, k_scale=k_scale, v_scale=v_scale)


def describe_call(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, k_scale: Tensor, v_scale: Tensor) -> Call:
    tensors = k, v, k_cache, v_cache, k_scale, v_scale
    return Call._make((
        *k.shape, min(k_cache.shape[2], MAX_POSITIONS), DTYPE_NAMES[k.dtype], all(map(rows_are_aligned, tensors)),
        *(stride for tensor in tensors for stride in strides(tensor)[:-1]),
    ))  # fmt: skip


def launcher(dispatcher: Dispatcher) -> Callable[..., None]:
    """The eager call. Everything that `key` determines is checked and bound once."""
    memo = Memo()

    def bind(*tensors: Tensor) -> Run:
        check_arguments(*tensors)
        k, v, k_cache, v_cache, _, k_scale, v_scale = tensors
        if not k.numel():
            return lambda *_: None
        call = describe_call(k, v, k_cache, v_cache, k_scale, v_scale)
        run = dispatcher.bind(call, k.get_device()) if k.is_cuda else reference
        return only_if_apart(run, dict(zip(SIGNATURE.tensors, tensors, strict=True)), ["k_cache", "v_cache"])

    def launch(
        k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, seq_lens: Tensor, k_scale: Tensor, v_scale: Tensor
    ) -> None:
        tensors = k, v, k_cache, v_cache, seq_lens, k_scale, v_scale
        key = layouts(*tensors)
        (memo.runs.get(key) or memo.remember(key, bind(*tensors)))(*tensors)

    return launch


def define(dispatcher: Dispatcher) -> Callable[..., None]:
    launch = launcher(dispatcher)
    operator = register("append_kv_int8", SCHEMA, launch)

    def append_kv_int8(
        k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, seq_lens: Tensor, *, k_scale: Tensor, v_scale: Tensor
    ) -> None:
        """Stores k and v [B, S, KVH, D] in int8 caches [B, KVH, capacity, D], whose scales are float32 [KVH, D].

        Token s goes to position seq_lens[b] - S + s, or nowhere if that is negative. A code is x / scale in
        float32, rounded half to even and clamped to [-128, 127], as in ONNX Runtime. NaN gives 0.
        """
        require_tensors(k=k, v=v, k_cache=k_cache, v_cache=v_cache, seq_lens=seq_lens, k_scale=k_scale, v_scale=v_scale)
        if not torch.compiler.is_compiling():
            return launch(k, v, k_cache, v_cache, seq_lens, k_scale, v_scale)
        return operator(k.detach(), v.detach(), k_cache, v_cache, seq_lens, k_scale.detach(), v_scale.detach())

    return append_kv_int8
