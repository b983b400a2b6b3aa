"""Views against torch's own, and the checks of layout and overlap."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from autotune.runtime.scalars import checked_size
from autotune.runtime.symbols import Trace
from autotune.runtime.tensors import keep_apart, view_of, window

BUFFER = torch.arange(256, dtype=torch.int16).view(torch.float16)
TENSORS = st.builds(
    BUFFER.as_strided,
    st.tuples(*[st.integers(1, 3)] * 2, st.sampled_from([1, 2, 3, 8])),
    st.tuples(*[st.sampled_from([0, 1, 2, 4, 6, 8, 12, 16])] * 3),
    st.integers(0, 24),
)


def elements(tensor):
    return tensor.view(torch.int16).flatten().tolist()


def are_apart(out, source, traced=None):
    """`traced` are other tensors of the same layouts."""
    trace = Trace()
    views = [view_of(tensor, trace.parameter(), trace.parameter()) for tensor in traced or (out, source)]
    keep_apart(trace, {"source": views[1], "out": views[0]}, {"out": []})
    bound = trace.compile("apart")()
    try:
        bound[0](bound, out, out.data_ptr(), source, source.data_ptr())
    except ValueError as error:
        assert "out shares memory with source" in str(error)
        return False
    return True


@pytest.mark.parametrize(
    "take",
    [
        *(lambda t: t[1], lambda t: t[-1, 1:], lambda t: t[..., -3:], lambda t: t[:, None, :-1], lambda t: t[None]),
        *(lambda t: t[1:3, :, 2], lambda t: t.mT[1:], lambda t: t.unflatten(2, (2, 4))[..., 1, :], lambda t: t[2:2]),
    ],
)
def test_a_view_is_what_torch_makes(take):
    tensor = BUFFER[8:248].view(4, 6, 10)[..., :8]
    view = take(view_of(tensor))
    found = window(tensor, None, view.shape, view.stride, view.offset)
    assert (found.shape, elements(found)) == (take(tensor).shape, elements(take(tensor)))


@given(TENSORS)
def test_dimensions_are_merged_only_where_one_stride_leads_through_them(tensor):
    if (view := view_of(tensor)).has_one_stride(0, 2):
        merged = view.merged(0, 2)
        assert elements(window(tensor, None, merged.shape, merged.stride, 0)) == elements(tensor)
    elif tensor.shape[1] > 1:
        with pytest.raises(RuntimeError):
            tensor.view(-1, tensor.shape[2])


@settings(deadline=None, max_examples=500)
@given(TENSORS, TENSORS)
def test_tensors_with_an_element_in_common_are_refused(source, out):
    assert not (set(elements(out)) & set(elements(source)) and are_apart(out, source))


@settings(max_examples=500)
@given(TENSORS)
def test_an_output_that_holds_an_element_twice_is_refused(out):
    assert view_of(out).overlaps_itself or len(set(elements(out))) == out.numel()


def test_columns_heads_and_halves_of_one_buffer_are_apart_until_they_meet():
    buffer = BUFFER.view(4, 4, 16)
    for out, source in [
        (buffer[..., :12], buffer[..., 12:]),
        (buffer[:1, 0, 6:], buffer[:1, 0, :6]),
        (buffer[:, 2:], buffer[:, :2]),
        (buffer[:2], buffer[2:]),
        (buffer[..., :8].transpose(0, 1), buffer[:1, :, 8:]),
    ]:
        assert are_apart(out, source) and not view_of(out).overlaps_itself
    assert not are_apart(buffer[..., :7], buffer[..., 6:])


def test_the_check_looks_at_the_addresses_of_each_call():
    assert not are_apart(BUFFER[7:15], BUFFER[:8], traced=(BUFFER[8:16], BUFFER[:8]))


@given(TENSORS.map(lambda tensor: tensor.as_strided(tensor.shape, (*tensor.stride()[:2], 1))))
def test_aligned_means_that_each_row_starts_and_ends_on_16_bytes(tensor):
    starts = elements(tensor[..., 0])
    assert view_of(tensor).rows_are_aligned == all(edge % 8 == 0 for edge in (*starts, tensor.shape[2]))


def test_the_stride_of_a_single_row_does_not_count():
    view = view_of(BUFFER.as_strided((1, 2, 1, 8), (3, 24, 5, 1)))
    assert view.strides == (48, 24, 8, 1) and view.rows_are_aligned


def test_a_tensor_is_no_size_since_reading_it_would_wait_for_the_device():
    with pytest.raises(TypeError, match="max_seq_len must be an int, not Tensor"):
        checked_size("max_seq_len", torch.tensor(5))
