"""What a row of a paged cache holds. Nothing here needs torch."""

from typing import Any, NamedTuple

PAGE_SIZE = 64  # the usual one
TOP_K = 2048  # the usual number of keys that sparse attention keeps
GROUP = 128  # channels that share a float32 scale, in a cache and in a weight


class CacheFormat(NamedTuple):
    latent: int  # a key is both; a value is the latent part alone
    rope: int
    is_fp8: bool = False
    holds_scales: bool = False  # a row is then the latent's codes, a scale for each group, and RoPE in bf16

    @property
    def width(self) -> int:
        return self.latent + self.rope

    @property
    def rope_byte(self) -> int:
        return self.latent + 4 * self.latent // GROUP

    @property
    def row(self) -> int:
        """The last dimension of such a cache."""
        return self.rope_byte + 2 * self.rope if self.holds_scales else self.width

    def __str__(self) -> str:
        kind = f"e4m3 with a scale for every {GROUP} channels" if self.holds_scales else "e4m3 with kv_scale"
        return f"{self.row} wide, in {kind if self.is_fp8 else '16 bits'}"


MLA = CacheFormat(512, 64)
MLA_FP8 = MLA._replace(is_fp8=True)
MLA_SCALED = MLA_FP8._replace(holds_scales=True)  # sparse attention's
FORMATS = MLA, MLA_FP8, MLA_SCALED

# The indexer's keys. A page has all its keys' codes, and then all their scales.
INDEX = CacheFormat(128, 0, is_fp8=True, holds_scales=True)


def format_of(cache: Any) -> CacheFormat:
    """Of a tensor that has passed the checks."""
    return next(one for one in FORMATS if (one.row, one.is_fp8) == (cache.shape[-1], cache.itemsize == 1))
