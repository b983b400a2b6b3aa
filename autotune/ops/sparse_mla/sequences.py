"""The sequences that a shape is timed with."""

# In decode each token keeps one in 16 of its own sequence's keys. In prefill all draw from one sequence's.
MOST_DECODE_TOKENS, DECODE_SPREAD, PREFILL_SPREAD = 256, 16, 4


def timed_sequences(tokens: int) -> tuple[int, int]:
    """How many there are, and how many keys each has for every one that a token keeps."""
    return (tokens, DECODE_SPREAD) if tokens <= MOST_DECODE_TOKENS else (1, PREFILL_SPREAD)
