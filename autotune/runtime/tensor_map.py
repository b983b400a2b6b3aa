"""The descriptors that a kernel's TMA copies take."""

import ctypes
import functools
import math
import struct
from collections.abc import Sequence
from ctypes import byref, c_void_p

from .binder import Memo
from .driver import checked_status, libcuda
from .symbols import Number, Symbol, Trace

TENSOR_MAP_BYTES = 128  # and its alignment

# NVIDIA's release notes: a Blackwell card can fault on the map of a small tensor that is not dense, unless bit 85 is 0.
BLACKWELL, SMALL_BYTES, FAULTY_BIT = range(100, 130), 128 << 10, 85

# From cuda.h. A copy needs only the width of an element.
ELEMENTS, SWIZZLES, L2_PROMOTION_256B = {1: 0, 2: 1, 4: 2}, {0: 0, 32: 1, 64: 2, 128: 3}, 3

Sizes = Sequence[Number]  # outermost first, in elements


class TensorMap:
    """One of a plan's. It owns the driver's arguments, so it belongs to one thread."""

    def __init__(self, arch: int, itemsize: int, shape: Sizes, strides: Sizes, box: Sizes, swizzle: int) -> None:
        rank, in_bytes = len(shape), [stride * itemsize for stride in strides]
        self._sizes = *shape[::-1], *in_bytes[::-1], 0, *box[::-1], *[1] * rank
        self._is_faulty = arch in BLACKWELL and _may_be_small(shape, strides, itemsize)
        self._known, self._pack = Memo(), struct.Struct(f"={2 * rank}Q{2 * rank}I").pack_into
        self._room = room = ctypes.create_string_buffer(2 * TENSOR_MAP_BYTES + 24 * rank)
        self._at, self._address = -ctypes.addressof(room) % TENSOR_MAP_BYTES, c_void_p()
        self._encoded = memoryview(room).cast("B")[self._at : self._at + TENSOR_MAP_BYTES]
        arrays = (byref(room, self._at + TENSOR_MAP_BYTES + rank * offset) for offset in (0, 8, 16, 20))
        head = byref(room, self._at), ELEMENTS[itemsize], rank, self._address
        modes = 0, SWIZZLES[swizzle], L2_PROMOTION_256B, 0
        self._fill = functools.partial(libcuda().cuTensorMapEncodeTiled, *head, *arrays, *modes)

    def write(self, trace: Trace, address: Number) -> Symbol:
        """A run encodes it once for each address and size."""
        key = address, *(size for size in self._sizes if isinstance(size, Symbol))
        operands = self._known.get, key, self._encode, self._sizes
        return trace.derive("{0}({1}) or {2}({1}, {3})", operands, b"", is_late=True)

    def _encode(self, key: tuple[int, ...], sizes: Sizes) -> bytes:
        self._pack(self._room, self._at + TENSOR_MAP_BYTES, *sizes)
        self._address.value = key[0]
        if status := self._fill():
            checked_status(status, "encoding a tensor map")
        if self._is_faulty:
            self._encoded[FAULTY_BIT // 8] &= ~(1 << FAULTY_BIT % 8)
        encoded: bytes = self._known.remember(key, self._encoded.tobytes())
        return encoded


def _may_be_small(shape: Sizes, strides: Sizes, itemsize: int) -> bool:
    """Where axes overlap, the map does not tell how small the tensor is."""
    reach = 1 + sum((size - 1) * stride for size, stride in zip(shape, [*strides, 1], strict=True))
    return bool(reach < math.prod(shape) or math.prod(shape) * itemsize < SMALL_BYTES)
