"""The sequence lengths that a shape is timed with."""

import statistics

from ...runtime.formats import MLA
from ...runtime.signature import Shape
from ..typical_lengths import LENGTHS, MIXED, typical_lengths

UNBOUNDED = 131072  # engines pass a bound like this whatever the lengths are, so it says nothing about them
TURNS = 3
SHORT, MEDIUM, LONG, BESIDE_LONG = 2048, 8192, 32768, 512
TIMED_US, MOST_TYPICAL_US = 300, 500  # of one call. The second is 1.5 GB of keys.

# Roughly an H100. They only size the inputs, so a shape is the same problem on every card.
BYTES_PER_US, FLOPS_PER_US = 3e6, 6e8
FLOPS_PER_PAIR = 2 * (MLA.width + MLA.latent)  # of a query row and a key


def key_us(shape: Shape) -> float:
    """What one more cached token costs. A 16-bit cache is assumed, so that both kinds get the same lengths."""
    return float(max(2 * MLA.width / BYTES_PER_US, shape["heads"] * shape["q_len"] * FLOPS_PER_PAIR / FLOPS_PER_US))


def timed_lengths(shape: Shape, turn: int) -> list[int]:
    """Those that the shape names. Without any, every sequence is at a real bound, and no real bound means MIXED."""
    batch, bound = shape["batch"], shape["kv_len"]
    if bound < UNBOUNDED and LENGTHS not in shape:
        return [bound] * batch
    least = max(128, 2 * shape["q_len"])
    if typical := typical_lengths(shape.get(LENGTHS, MIXED)):
        most_keys = shape.get("most_keys") or int(MOST_TYPICAL_US / key_us(shape))
        mean = (typical[0], statistics.median(typical), typical[-1])[turn % TURNS]
        lengths = _uneven(min(mean, most_keys // batch), batch)
    else:
        lengths = _mixed(shape, turn, min(least, bound))
    return [min(max(length, least), bound) for length in lengths]


def _uneven(mean: float, batch: int) -> list[int]:
    """The first is the mean itself."""
    return [int(mean * (0.25 + 1.5 * ((0.5 + 0.618 * i) % 1))) for i in range(batch)]


def _mixed(shape: Shape, turn: int, least: int) -> list[int]:
    """The turns are short, uneven, and one long among short."""
    batch = shape["batch"]
    total = max(int(TIMED_US / key_us(shape)), least * batch)
    if turn % TURNS == 0:
        return [min(SHORT, total // batch // 4)] * batch
    if turn % TURNS == 1:
        return _uneven(min(MEDIUM, total // batch // 2), batch)
    others = [max(least, min(BESIDE_LONG, total // batch // 2))] * (batch - 1)
    return [*others[: batch // 2], min(LONG * min(batch, 2), total - sum(others)), *others[batch // 2 :]]


def _every_length(shape: Shape) -> list[int]:
    return [length for turn in range(TURNS) for length in timed_lengths(shape, turn)]


def mean_keys(shape: Shape) -> int:
    """The cached tokens of the mean timed call."""
    return sum(_every_length(shape)) // TURNS


def flops(shape: Shape) -> int:
    """Of the mean timed call, which is causal."""
    seeing = [(length, min(length, shape["q_len"])) for length in _every_length(shape)]
    pairs = sum(tokens * length - tokens * (tokens - 1) // 2 for length, tokens in seeing)
    return int(shape["heads"] * pairs * FLOPS_PER_PAIR // TURNS)
