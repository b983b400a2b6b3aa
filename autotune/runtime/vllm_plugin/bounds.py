"""The bounds that a step gives MLALayer.forward, from what the host knows of its requests. Nothing here needs vLLM."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# A short chunk has at most this many new tokens, and at least this many keys for each. It is cheaper to absorb.
SHORT_CHUNK, KEYS_PER_TOKEN = 128, 4
WORTH_A_FORM = 2048  # keys. Expanding fewer costs less than the launches of the absorbed form.


def rounded_up(size: int) -> int:
    """To one of eight sizes in an octave. cuBLAS takes a third of a millisecond over each size that is new to it."""
    step = 1 << max(int(size).bit_length() - 4, 6)
    return -(-int(size) // step) * step


class Requests(NamedTuple):
    counts: NDArray[np.integer]  # of new tokens
    lengths: NDArray[np.integer]  # at most
    is_decode: NDArray[np.bool_]

    def with_short_chunks(self) -> "Requests":
        """Beside a longer prefill they count as decodes, so that a hit in the prefix cache is not expanded with it."""
        counts, lengths, is_decode = self
        is_short = ~is_decode & (counts <= SHORT_CHUNK) & (lengths >= KEYS_PER_TOKEN * counts)
        if lengths[is_short].sum() < WORTH_A_FORM or counts.max() <= SHORT_CHUNK:  # the layer then finds them itself
            return self
        return self._replace(is_decode=counts <= counts[is_short].max())

    def bounds(self) -> dict[str, Any]:
        """For a step that has a prefill."""
        counts, lengths, is_decode = self
        return dict(
            max_total_len=rounded_up(lengths.sum()),
            decode_seqlen_q=int(counts[is_decode].max(initial=0)),
            max_prefill_total=rounded_up(lengths[~is_decode].sum()),
            max_prefill_len=1 << int(lengths[~is_decode].max() - 1).bit_length(),  # it only meets index_topk
        )
