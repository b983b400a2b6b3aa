"""e4m3 with a scale for every 128 channels: the rounding, and the bytes of the two caches that hold it."""

import torch
from torch import Tensor

from ..formats import GROUP, INDEX, format_of

E4M3, E4M3_MAX = torch.float8_e4m3fn, 448
LEAST_AMAX = 1e-4
FP16_LATENT_MAX, FP16_ROPE_MAX = 61440, 65280  # the largest that a 656-byte row holds and fp16 does too


def quantized(x: Tensor, ue8m0: bool) -> tuple[Tensor, Tensor]:
    """The codes and the scales. NaN stays NaN, and has no say in a scale."""
    width = x.shape[-1]
    groups = torch.nn.functional.pad(x.detach().float(), (0, -width % GROUP)).unflatten(-1, (-(-width // GROUP), GROUP))
    amax = groups.abs().masked_fill_(groups.isnan(), 0).amax(-1).clamp_(min=LEAST_AMAX)
    scales = amax / amax.new_full((), E4M3_MAX)  # on a GPU, torch multiplies by a Python number's rounded reciprocal
    if ue8m0:
        scales = ((scales.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
    codes = (groups / scales[..., None]).clamp_(-E4M3_MAX, E4M3_MAX).to(E4M3)
    return codes.flatten(-2)[..., :width], scales


def quantize(x: Tensor, ue8m0: bool, out: Tensor, scales: Tensor) -> None:
    if x.numel():
        codes, found = quantized(x, ue8m0)
        out.view(torch.uint8).copy_(codes.view(torch.uint8))
        scales.copy_(found)


def dequantized(codes: Tensor, scales: Tensor, block_rows: int = GROUP) -> Tensor:
    """In float32. A scale covers `block_rows` rows and 128 columns, or what is left of them."""
    rows, columns = codes.shape
    spread = scales.detach().repeat_interleave(block_rows, 0)[:rows].repeat_interleave(GROUP, 1)[:, :columns]
    return codes.detach().view(E4M3).float().mul_(spread)


def packed_rows(latent: Tensor, k_rope: Tensor, ue8m0: bool = True) -> Tensor:
    """With `ue8m0` the scales are powers of two, so that a reader which rounds them to bf16 loses nothing."""
    if latent.dtype == torch.float16:
        latent, k_rope = latent.clamp(-FP16_LATENT_MAX, FP16_LATENT_MAX), k_rope.clamp(-FP16_ROPE_MAX, FP16_ROPE_MAX)
    parts = *quantized(latent, ue8m0), k_rope.detach().bfloat16()
    return torch.cat([part.contiguous().view(torch.uint8) for part in parts], -1)


def unpacked_rows(rows: Tensor, dtype: torch.dtype) -> Tensor:
    own = format_of(rows)
    codes, scales, rope = rows.tensor_split([own.latent, own.rope_byte], -1)
    latent = (
        codes.view(E4M3).float().unflatten(-1, (own.latent // GROUP, GROUP)) * scales.view(torch.float32)[..., None]
    )
    return torch.cat([latent.flatten(-2), rope.view(torch.bfloat16).float()], -1).to(dtype)


def indexer_parts(k_cache: Tensor) -> tuple[Tensor, Tensor]:
    """Views of an indexer's cache as bytes: the codes [pages, page_size, 128] and the scales [pages, page_size, 4]."""
    pages = k_cache.view(torch.uint8).flatten(1)
    page_size = pages.shape[1] // INDEX.row
    codes, scales = pages.split([page_size * INDEX.width, page_size * 4], 1)
    return codes.unflatten(1, (page_size, INDEX.width)), scales.unflatten(1, (page_size, 4))
