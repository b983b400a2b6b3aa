"""The peers of sparse_mla."""

from typing import Any

import torch
from torch import Tensor

from ...runtime.formats import MLA, MLA_SCALED, format_of
from . import PeerCall
from . import mla_decode as dense

HEAD_TILE, MOST_HEADS = 64, 128
FLASHINFER_K, FLASHINFER_TOKENS = 2048, 64


def flash_mla(library: Any, q: Tensor, kv: Tensor, indices: Tensor, softmax_scale: float, **_: Any) -> PeerCall | None:
    """Its decode kernel for the 656-byte cache, and else its prefill kernel. Heads are padded outside the time."""
    heads, lists = q.shape[1], indices[:, None]
    if q.dtype != torch.bfloat16 or heads > MOST_HEADS or indices.shape[1] % (2 * HEAD_TILE):
        return None
    padded = torch.nn.functional.pad(q, (0, 0, 0, -heads % HEAD_TILE))
    if not format_of(kv).holds_scales:
        arguments = padded, kv.view(-1, 1, MLA.width), lists, softmax_scale
        return lambda: library.flash_mla_sparse_fwd(*arguments, use_legacy=True)[0][:, :heads]
    if kv.dim() != 3 or kv.shape[1] != dense.FLASH_MLA_PAGE:
        return None
    queries, cache, plan = padded[:, None], kv.view(torch.float8_e4m3fn).unsqueeze(2), library.get_mla_metadata()[0]
    options = {"softmax_scale": softmax_scale, "indices": lists, "use_legacy": True}
    return lambda: library.flash_mla_with_kvcache(queries, cache, None, None, MLA.latent, plan, **options)[0][
        :, 0, :heads
    ]


def flash_attention(
    library: Any, q: Tensor, kv: Tensor, indices: Tensor, softmax_scale: float, **_: Any
) -> PeerCall | None:
    """Dense decode on pages of one token, with the lists as its table. So they may hold no padding."""
    if format_of(kv).holds_scales:
        return None
    lengths = torch.full_like(indices[:, 0], indices.shape[1])
    return dense.flash_attention(library, q[:, None], kv.view(-1, 1, MLA.width), indices, lengths, softmax_scale)


def flashinfer(library: Any, q: Tensor, kv: Tensor, indices: Tensor, softmax_scale: float, **_: Any) -> PeerCall | None:
    """Each token is a sequence. With the backend named, it raises where it would run its torch reference."""
    (tokens, heads, _width), k = q.shape, indices.shape[1]
    is_its_form = (heads, k, q.dtype) == (dense.FLASHINFER_HEADS, FLASHINFER_K, torch.bfloat16)
    is_its_cache = kv.shape[1:] == (dense.FLASHINFER_PAGE, MLA_SCALED.row)
    if not (is_its_form and is_its_cache and tokens <= FLASHINFER_TOKENS and dense.is_hopper(q.device)):
        return None
    lengths, scratch = indices.new_full((tokens,), k), dense.flashinfer_scratch(q.device)
    arguments = q[:, None], kv.view(torch.uint8), indices[:, None], lengths, scratch
    return lambda: library.mla.sparse_mla_decode_sm90(*arguments, sm_scale=softmax_scale, backend="specialized")[:, 0]
