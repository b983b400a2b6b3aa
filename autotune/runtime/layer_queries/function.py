"""layer_queries. Only the layer calls it, on a GPU, and has checked the caller's arguments."""

from collections.abc import Callable

from torch import Tensor

from ..arguments import DTYPE_NAMES
from ..cache.checks import scale_parts
from ..cache.layout import ROPE, WIDTH
from ..dispatch import Dispatcher, Memo
from ..layer.signature import QuerySettings
from ..layer.weights import require_dense
from ..layer_prepare.function import check_constants
from ..plans import Run
from ..tensors import layouts, strides
from .signature import SIGNATURE, Call

__all__ = ["SIGNATURE", "launcher"]


def launcher(dispatcher: Dispatcher) -> Callable[..., tuple[Tensor, Tensor, Tensor]]:
    memo = Memo()

    def bind(
        settings: QuerySettings,
        x: Tensor, key: Tensor, weight: Tensor, scale: Tensor | None, w_uk: Tensor, table: Tensor, kv_cache: Tensor,
    ) -> Run:  # fmt: skip
        (tokens, k), (heads, nope, _), (pages, page_size, _) = x.shape, w_uk.shape, kv_cache.shape
        dtype = DTYPE_NAMES[x.dtype]
        call = Call._make((
            tokens, len(table), heads, k, nope, dtype if scale is None else "fp8", dtype, DTYPE_NAMES[kv_cache.dtype],
            settings.kv_len, page_size, pages, settings.interleaved, settings.ue8m0,
            len(weight) - heads * (nope + ROPE),
            *(0 if tensor is None else strides(tensor)[0] for tensor in (x, key, weight, scale, w_uk)),
            *strides(kv_cache)[:2], strides(table)[0],
        ))  # fmt: skip
        return dispatcher.bind(call, x.get_device())

    def launch(
        x: Tensor, key: Tensor, weight: Tensor, weight_scale: Tensor | None, w_uk: Tensor,
        q_norm: Tensor | None, kv_norm: Tensor, frequencies: Tensor,
        block_table: Tensor, cu_seqlens: Tensor, seq_lens: Tensor, kv_cache: Tensor, kv_scale: float | Tensor | None,
        settings: QuerySettings, q: Tensor | None = None, lengths: Tensor | None = None, places: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
        """Caches `key` [T, 576], and takes x [T, K] through `q_norm`, `weight` and w_uk [H, nope, 512].

        Gives q [B, 1, H, 576], the lengths to attend to, and each token's sequence or -1. A sequence with no token gets
        length 0, and junk in q. No earlier kernel may still be writing a weight, a norm or the frequencies.
        """
        described = x, key, weight, weight_scale, w_uk, block_table, kv_cache
        layout = layouts(*described, q_norm, kv_norm, frequencies), settings
        if not (run := memo.runs.get(layout)):
            check_constants(q_norm, kv_norm, frequencies, x.device)
            require_dense(q_b=weight, q_b_scale=weight_scale, q_norm=q_norm, kv_norm=kv_norm, frequencies=frequencies)
            require_dense(kv_b=w_uk[0])
            run = memo.remember(layout, bind(settings, *described))
        if q is None or lengths is None or places is None:
            q = x.new_empty((seq_lens.shape[0], 1, w_uk.shape[0], WIDTH))
            lengths, places = seq_lens.new_empty(seq_lens.shape), seq_lens.new_empty(x.shape[0])
        scale, factor = scale_parts(kv_scale)
        run(
            x, key, weight, weight_scale, w_uk, q_norm, kv_norm, frequencies, block_table, cu_seqlens, seq_lens,
            kv_cache, scale, q, lengths, places, settings.eps, settings.rope_factor, factor,
        )  # fmt: skip
        return q, lengths, places

    return launch
