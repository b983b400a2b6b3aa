import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from autotune.runtime.scalars import checked_size
from autotune.runtime.arguments import is_aligned
from autotune.runtime.tensors import overlap_check

BUFFER = torch.empty(1024, dtype=torch.bfloat16)


def views(sizes):
    def view(rows, width, stride, offset):
        return BUFFER.as_strided((rows, width), (stride, 1), offset)

    return st.builds(view, st.integers(1, 4), sizes.filter(bool), sizes, sizes)


def require_apart(out, source):
    overlap_check({"x": source, "out": out}, ["out"])(source, out)


def starts(view):
    return [view.storage_offset() + i * view.stride(0) for i in range(len(view))]


def elements(view):
    return [start + column for start in starts(view) for column in range(view.shape[1])]


@settings(deadline=None, max_examples=300)
@given(views(st.sampled_from([0, 8, 16, 24, 32, 4, 9])))
def test_aligned_means_whole_separate_16_byte_rows(view):
    whole = all(edge % 8 == 0 for start in starts(view) for edge in (start, start + view.shape[1]))
    assert is_aligned(view) == (whole and len(set(elements(view))) == view.numel())


@settings(deadline=None, max_examples=500)
@given(views(st.integers(0, 12)), views(st.integers(0, 12)))
def test_an_out_that_shares_an_element_with_an_input_is_refused(out, source):
    if set(elements(out)) & set(elements(source)):
        with pytest.raises(ValueError, match="out shares memory with x"):
            require_apart(out, source)


@pytest.mark.parametrize("rows", [1, 4])
def test_neighbouring_columns_of_one_buffer_are_apart_until_they_meet(rows):
    matrix = BUFFER.view(-1, 16)[:rows]
    require_apart(matrix[:, :6], matrix[:, 6:])
    require_apart(matrix[:, 6:], matrix[:, :6])
    with pytest.raises(ValueError, match="shares memory"):
        require_apart(matrix[:, :7], matrix[:, 6:])


def test_a_tensor_is_no_size_since_reading_it_would_wait_for_the_device():
    with pytest.raises(TypeError, match="max_seq_len must be an int, not Tensor"):
        checked_size("max_seq_len", torch.tensor(5))
