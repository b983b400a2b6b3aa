"""layer_attend. Only the layer calls it, on a GPU, and has checked the caller's arguments."""

from collections.abc import Callable

from torch import Tensor

from ..arguments import DTYPE_NAMES
from ..cache.checks import scale_parts
from ..dispatch import Dispatcher, Memo
from ..layer.weights import require_dense
from ..plans import Run
from ..tensors import layouts, strides
from .signature import SIGNATURE, Call

__all__ = ["SIGNATURE", "launcher"]


def launcher(dispatcher: Dispatcher) -> Callable[..., Tensor]:
    memo = Memo()

    def bind(
        kv_len: int,
        q: Tensor, q_rope: Tensor, kv_cache: Tensor, table: Tensor, w_uv: Tensor, out: Tensor,
    ) -> Run:  # fmt: skip
        require_dense(kv_b=w_uv[0].mT)
        tokens, heads, value = out.shape
        call = Call._make((
            tokens, len(table), heads, value, kv_len, DTYPE_NAMES[q.dtype], DTYPE_NAMES[kv_cache.dtype],
            kv_cache.shape[1], *strides(q)[::2], *strides(q_rope)[::2],
            *strides(kv_cache)[:2], strides(table)[0], strides(w_uv)[0],
        ))  # fmt: skip
        return dispatcher.bind(call, q.get_device())

    def launch(
        q: Tensor, q_rope: Tensor, kv_cache: Tensor, block_table: Tensor, seq_lens: Tensor, cu_seqlens: Tensor,
        w_uv: Tensor, tokens: int, softmax_scale: float, max_seq_len: int,
        kv_scale: float | Tensor | None = None, out: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        """Attends q [B, 1, H, 512] with its rotary part, and takes the result through w_uv [H, 512, V], K-major.

        Row cu_seqlens[b + 1] - 1 of the contiguous out [tokens, H, V] is that of sequence b, if it has a token.
        Any other row gets zeros.
        """
        out = q.new_empty((tokens, w_uv.shape[0], w_uv.shape[2])) if out is None else out
        described = q, q_rope, kv_cache, block_table, w_uv, out
        layout = layouts(*described), max_seq_len
        run = memo.runs.get(layout) or memo.remember(layout, bind(max_seq_len, *described))
        scale, factor = scale_parts(kv_scale)
        run(q, q_rope, kv_cache, block_table, seq_lens, cu_seqlens, w_uv, scale, out, softmax_scale, factor)
        return out

    return launch
