from hypothesis import given, settings
from hypothesis import strategies as st

from autotune.runtime.arena import stacked
from autotune.runtime.symbols import Trace
from autotune.runtime.views import View

SIZES = st.sampled_from([0, 1, 511, 513, 4000, 90000])


def layout(lives, traced, sizes):
    """The starts and the total for `sizes`, by code that was traced with others."""
    trace = Trace()
    memories = [View.dense("int8", [trace.number(size)]).memory for size in traced]
    starts, total = stacked(dict(zip(memories, lives, strict=True)))
    return trace.compile("arena", tuple(starts[memory] for memory in memories), total)(*sizes)[1:3]


@settings(deadline=None)
@given(st.lists(st.tuples(st.integers(0, 6), st.integers(1, 4), SIZES, SIZES), min_size=1, max_size=9))
def test_temporaries_that_are_in_use_together_never_meet_whatever_sizes_were_traced(drawn):
    firsts, lengths, traced, sizes = zip(*drawn, strict=True)
    lives = [range(first, first + length) for first, length in zip(firsts, lengths, strict=True)]
    starts, total = layout(lives, traced, sizes)
    for entry in range(10):
        used = sorted((at, at + size) for at, size, life in zip(starts, sizes, lives, strict=True) if entry in life)
        assert all(end <= start for (_, end), (start, _) in zip(used, [*used[1:], (total, 0)], strict=False))
    assert all(start % 512 == 0 for start in starts)


def test_two_small_ones_share_the_room_of_a_large_one_that_has_ended():
    sizes = [4096, 2048, 2048]
    assert layout([range(2), range(2, 4), range(3, 5)], sizes, sizes) == ((0, 0, 2048), 4096)
