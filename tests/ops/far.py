"""Calls in which one stride takes a tensor's last index beyond 2^32 elements."""

import pytest

from tests.interpreter import Interpreted
from tests.ops.examples import agree, declaration, example, has_any_last_stride
from tests.tensors import unbacked

FAR_BYTES = 4 * 2**32 + (64 << 20)
LARGE = pytest.mark.xdist_group("large")  # with --dist=loadgroup, only one such test has the GPU's memory at a time


def free_axes(one, name):
    """Those whose stride may be anything. A weight that may be transposed must still have a contiguous dimension."""
    tensor = one.arguments[name]
    is_loose = tensor.numel() > 1 and tensor.itemsize == 4 and has_any_last_stride(one.declared(name), tensor)
    return [axis for axis, size in enumerate(tensor.shape) if size > 1 and (is_loose or tensor.stride(axis) > 1)]


def unreached(function, one, judge, memory):
    """The tensors and axes with which the outcome is wrong."""
    verdicts = {}
    for name, near in one.tensors.items():
        for axis in free_axes(one, name):
            strides = list(near.stride())
            strides[axis] = 2**32 // (near.shape[axis] - 1) // 256 * 256 + 256
            far = memory.view(near.dtype).as_strided(near.shape, strides).copy_(near)
            verdicts[name, axis] = judge(one.copy().changed({name: far}).run(function))
    assert verdicts
    return [place for place, is_right in verdicts.items() if not is_right]


def unreached_in_the_interpreter(op, folder):
    function, one = getattr(Interpreted(folder), op), example(op, declaration(op).forms[-1])
    wanted = one.copy().run(function)
    return unreached(function, one, lambda found: agree(found, wanted, {}), unbacked(FAR_BYTES))
