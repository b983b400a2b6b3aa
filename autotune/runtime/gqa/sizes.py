"""The limits of the kernels on a pair of caches. Nothing here needs torch."""

MAX_CAPACITY = 2**31 - 1  # positions are int32, so a kernel sees no more of a cache than this
