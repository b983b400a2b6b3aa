"""The usual sizes of Qwen's indexer, and the limits of its kernels. Nothing here needs torch."""

HEADS, HEAD_DIM, ROTARY_PAIRS = 4, 128, 32
RATIO, BUDGET, EPS = 4, 2048, 1e-6

MAX_HEAD_DIM = 256  # a kernel holds a whole head in one tile
MAX_SIZE = 1 << 29  # of a length, a budget and a ratio: kernels add a few of them in 32 bits
