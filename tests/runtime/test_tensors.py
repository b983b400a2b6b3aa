"""The checks for tensors of any rank."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from autotune.runtime.tensors import overlap_check, require_no_self_overlap, rows_are_aligned, strides

BUFFER = torch.arange(256, dtype=torch.int16)
VIEWS = st.builds(
    BUFFER.as_strided,
    st.tuples(*[st.integers(1, 3)] * 3),
    st.tuples(*[st.sampled_from([0, 1, 2, 4, 6, 12, 36])] * 3),
    st.integers(0, 24),
)


def refuses(check, *arguments):
    try:
        check(*arguments)
    except ValueError:
        return True
    return False


@given(VIEWS, VIEWS)
def test_tensors_with_an_element_in_common_are_refused(source, out):
    check = overlap_check({"source": source, "out": out}, ["out"])
    assert refuses(check, source, out) or not torch.isin(source.flatten().clone(), out.flatten().clone()).any()


@given(VIEWS)
def test_an_output_that_holds_an_element_twice_is_refused(out):
    assert refuses(require_no_self_overlap, "out", out) or len(out.unique()) == out.numel()


def test_columns_heads_and_halves_of_one_buffer_are_apart():
    buffer = BUFFER.view(4, 4, 16)
    for out, source in [
        (buffer[..., :12], buffer[..., 12:]),
        (buffer[:, 2:], buffer[:, :2]),
        (buffer[:2], buffer[2:]),
        (buffer[..., :8].transpose(0, 1), buffer[:1, :, 8:]),
    ]:
        assert not refuses(require_no_self_overlap, "out", out)
        assert not refuses(overlap_check({"out": out, "source": source}, ["out"]), out, source)


def test_the_check_looks_at_the_addresses_of_each_call():
    check = overlap_check({"x": BUFFER[:8], "scale": None, "out": BUFFER[8:16]}, ["out"])
    with pytest.raises(ValueError, match="out shares memory with x"):
        check(BUFFER[:8], None, BUFFER[7:15])


def test_the_stride_of_a_single_row_does_not_count():
    view = BUFFER.as_strided((1, 2, 1, 8), (3, 24, 5, 1))
    assert strides(view) == (48, 24, 8, 1)
    assert rows_are_aligned(view)
    assert not rows_are_aligned(BUFFER.as_strided((2, 8), (12, 1)))
    assert not rows_are_aligned(BUFFER[4:12])
