"""Tensors with no memory. Checks and stages see these, so that they run once for a layout and not at each call."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from .symbols import Number, Symbol, either

ALIGNMENT = 16  # bytes; what vector loads and TMA need
BUFFER_ALIGNMENT = 512  # bytes; that of torch's allocator, and of each part of a program's one allocation

# Engines keep e4m3 as bytes.
TORCH_NAMES = {
    "bf16": ["bfloat16"], "fp16": ["float16"], "fp32": ["float32"],
    "fp8": ["float8_e4m3fn", "uint8"], "int8": ["int8"], "int32": ["int32"],
}  # fmt: skip
ITEMSIZES = {"bf16": 2, "fp16": 2, "fp32": 4, "fp8": 1, "int8": 1, "int32": 4}


@dataclass(eq=False)
class Memory:
    """That of an argument, a result or a temporary."""

    dtype: str  # one of ours, or else torch's name
    torch_dtype: str = ""  # for messages
    misalignment: int = 0  # its address modulo ALIGNMENT
    address: Number = None  # late, like the next. A temporary gets its own once all are known.
    tensor: Symbol | None = None  # a temporary has none
    whole: "View | None" = None

    @property
    def nbytes(self) -> Number:
        assert self.whole
        return math.prod(self.whole.shape, start=ITEMSIZES[self.dtype])


@dataclass(frozen=True, eq=False)
class View:
    """Its methods do what torch's do, but a slice must lie within its dimension."""

    memory: Memory
    shape: tuple[Number, ...]
    stride: tuple[Number, ...]
    offset: Number = 0  # in elements
    cast: str = ""  # its dtype, if not that of its memory

    @classmethod
    def dense(cls, dtype: str, shape: Sequence[Number]) -> Self:
        view = cls(Memory(dtype, f"torch.{TORCH_NAMES[dtype][0]}"), tuple(shape), dense_strides(shape))
        view.memory.whole = view
        return view

    @property
    def dtype(self) -> str:
        return self.cast or self.memory.dtype

    @property
    def itemsize(self) -> int:
        return ITEMSIZES[self.dtype]

    @property
    def address(self) -> Number:
        return self.memory.address + self.offset * self.itemsize

    @property
    def is_empty(self) -> bool:
        return not all(self.shape)

    @property
    def strides(self) -> tuple[Number, ...]:
        """torch leaves the stride of a dimension of size 1 arbitrary. Here it steps just over the next dimension."""
        found, dense = [], 1
        for size, stride in zip(reversed(self.shape), reversed(self.stride), strict=True):
            found.append(either(size > 1, stride, dense))
            dense = found[-1] * size
        return tuple(reversed(found))

    def starts_on(self, boundary: int) -> bool:
        return not (self.memory.misalignment + self.offset * self.itemsize) % boundary

    @property
    def rows_are_aligned(self) -> bool:
        """Whether every row, along the contiguous last dimension, starts and ends on a 16-byte boundary."""
        steps = (*self.strides[:-1], self.shape[-1])
        return self.starts_on(ALIGNMENT) and not any(step * self.itemsize % ALIGNMENT for step in steps)

    def has_one_stride(self, first: int, end: int) -> bool:
        """Whether those dimensions can be viewed as one."""
        strides = self.strides
        return all(strides[i] == strides[i + 1] * self.shape[i + 1] for i in range(first, end - 1))

    @property
    def overlaps_itself(self) -> bool:
        """Unless each dimension steps over all those with a smaller stride."""
        if self.is_empty or (self.has_one_stride(0, len(self.shape)) and self.strides[-1:] != (0,)):
            return False
        reach = 1
        for stride, size in sorted(one for one in zip(self.stride, self.shape, strict=True) if one[1] > 1):
            if stride < reach:
                return True
            reach += stride * (size - 1)
        return False

    @property
    def span(self) -> Number:
        """Bytes from the first element to the end of the last."""
        return self.itemsize * sum((step * (size - 1) for step, size in zip(self.stride, self.shape, strict=True)), 1)

    def __getitem__(self, index: Any) -> Self:
        parts = list(index) if isinstance(index, tuple) else [index]
        at = next((i for i, part in enumerate(parts) if part is ...), len(parts))
        named = sum(part is not None and part is not ... for part in parts)
        parts[at : at + 1] = [slice(None)] * (len(self.shape) - named)
        dimensions, kept, offset = zip(self.shape, self.stride, strict=True), [], self.offset
        for part in parts:
            size, stride = (1, 0) if part is None else next(dimensions)
            start, stop = (part.start, part.stop) if isinstance(part, slice) else (part, None)
            start, stop = _position(start, size, 0), _position(stop, size, size)
            if type(start) is not int or start:
                offset += start * stride
            if part is None or isinstance(part, slice):
                kept.append((stop - start, stride))
        return replace(self, shape=tuple(size for size, _ in kept), stride=tuple(s for _, s in kept), offset=offset)

    @property
    def mT(self) -> Self:
        (*sizes, rows, columns), (*strides, down, across) = self.shape, self.stride
        return replace(self, shape=(*sizes, columns, rows), stride=(*strides, across, down))

    def merged(self, first: int, end: int) -> Self:
        """With those dimensions as one, where they have one stride."""
        shape = (*self.shape[:first], math.prod(self.shape[first:end]), *self.shape[end:])
        return replace(self, shape=shape, stride=(*self.stride[:first], self.strides[end - 1], *self.stride[end:]))

    def unflatten(self, at: int, sizes: Sequence[Number]) -> Self:
        strides = (self.stride[at] * stride for stride in dense_strides(sizes))
        shape = (*self.shape[:at], *sizes, *self.shape[at + 1 :])
        return replace(self, shape=shape, stride=(*self.stride[:at], *strides, *self.stride[at + 1 :]))


def padded(size: Number) -> Number:
    return (size + (BUFFER_ALIGNMENT - 1)) // BUFFER_ALIGNMENT * BUFFER_ALIGNMENT


def dense_strides(shape: Sequence[Number]) -> tuple[Number, ...]:
    strides = [1]
    for size in reversed(shape):
        strides.append(strides[-1] * size)
    return tuple(reversed(strides[:-1]))


def _position(given: Number, size: Number, default: Number) -> Number:
    if given is None:
        return default
    return size + given if type(given) is int and given < 0 else given
