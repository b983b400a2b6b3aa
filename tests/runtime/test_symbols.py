"""Traced code gives what the Python would, or declines the numbers."""

import functools
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autotune.runtime.binder import MAX_REMEMBERED, Binder, Memo
from autotune.runtime.symbols import Trace, cdiv, cuts, either, least, most

FUNCTIONS = [
    lambda a, b: (a + 0) * 1 - b // 1 + (3 - a) * -b + abs(a - b) % 4 + (a > b) * 5,
    lambda a, b: (b and a // b) + (a and 7 % a) + (100 // a if a > 2 else a | 1),
    lambda a, b: (least(a, b), most(a, 3), min(a, b), max(b, 2, a), either(a == b, a, 9), cdiv(a, most(b, 1))),
    lambda a, b: (*sorted([a, b, 4]), (a, b) == (3, 3), a in (1, 2), {1: 10, 2: 20}.get(b, 0)),
    lambda a, b: sum(i * b for i in range(a)) + a / 2,
    lambda a, b: tuple((part.start, part.stop) for part in cuts(a, b + 1)),
    lambda a, b: (math.ceil(a / 4), math.sqrt(b / 4)),
    lambda a, b: (int(a / 4), round(b / 4), a / 4 // 1, {0.5: 1}.get(b / 4)),
    lambda a, b: (a & 3, b ^ a, 1 << a, b >> 1, 2**b, (a + 1) ** -0.5),
    lambda a, b: (a.bit_length(), divmod(b, 4), ~a),
    lambda a, b: (f"{a:02}", str(b)),
]


def binder_of(function, first=None):
    """Gives the bound function, and the list of the numbers that it was traced with."""
    binder, traced = Binder("test", first), []

    def write(trace, numbers):
        traced.append(repr(numbers))
        trace.write("return {}", function(*numbers))
        return ()

    return lambda *numbers: (bound := binder.bind(write, *numbers))[0](bound), traced


@pytest.mark.parametrize("function", FUNCTIONS)
@settings(deadline=None, max_examples=50)
@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), min_size=2, max_size=20), st.booleans())
def test_any_sequence_of_calls_gives_pythons_results(function, calls, starts_steady):
    bound, _ = binder_of(function, calls[0] if starts_steady else None)
    assert [bound(*numbers) for numbers in calls] == [function(*numbers) for numbers in calls]


def test_a_number_that_has_changed_once_needs_no_further_trace_but_for_a_new_branch():
    bound, traced = binder_of(lambda a, b: least(a, 5) * b if a < 100 else 0, (1, 2))
    assert [bound(a, 2) for a in (1, 2, 3, 50, 100, 4, 200)] == [2, 4, 6, 10, 0, 8, 0]
    assert traced == ["[1, 2]", "[2, 2]", "[100, 2]"]


def test_a_cache_may_keep_the_symbols_of_another_trace():
    doubled = functools.cache(lambda size: 2 * size)
    first, _ = binder_of(lambda a, b: doubled(a) + b)
    second, _ = binder_of(lambda a, b: (doubled(b) + 1) * a)
    assert [first(3, 1), second(5, 3), second(7, 3), second(7, 4), first(4, 1)] == [7, 35, 49, 63, 9]


def test_text_stays_text():
    trace, text = Trace(), "'); raise SystemExit # {} v0"
    trace.write("return {}", (text, float("inf")))
    bound = trace.compile(text)()
    assert bound[0](bound) == (text, float("inf"))


def test_an_address_cannot_decide_a_branch():
    with pytest.raises(TypeError, match="differ from run to run"):
        bool(Trace().parameter() % 16)


def test_ever_new_keys_take_bounded_memory_and_push_out_the_oldest():
    memo = Memo()
    for key in range(3 * MAX_REMEMBERED):
        memo.remember(key, print)
    assert list(memo) == list(range(2 * MAX_REMEMBERED, 3 * MAX_REMEMBERED))
