"""The descriptors that a kernel's TMA copies take."""

import ctypes
import functools
import math
import struct
from collections.abc import Callable
from ctypes import c_int, c_ubyte, c_void_p

from .binder import remember
from .driver import checked_status, libcuda

TENSOR_MAP_BYTES = 128  # and its alignment

# NVIDIA's release notes: a Blackwell card can fault on the map of a small tensor that is not dense, unless bit 85 is 0.
BLACKWELL, SMALL_BYTES, FAULTY_BIT = range(100, 130), 128 << 10, 85

# From cuda.h. A copy needs only the width of an element.
ELEMENTS, SWIZZLES, L2_PROMOTION_256B = {1: 0, 2: 1, 4: 2}, {0: 0, 32: 1, 64: 2, 128: 3}, 3

Sizes = tuple[int, ...]  # outermost first, in elements


class TensorMap:
    """One of a plan's. It owns the driver's arguments, so it belongs to one thread."""

    def __init__(self, arch: int, itemsize: int, rank: int, swizzle: int) -> None:
        self._is_faulty, self._itemsize = arch in BLACKWELL, itemsize
        self._sizes = struct.Struct(f"={2 * rank}Q{2 * rank}I")
        self._room = room = ctypes.create_string_buffer(2 * TENSOR_MAP_BYTES + self._sizes.size)
        self._at = -ctypes.addressof(room) % TENSOR_MAP_BYTES
        encoded, self._address = ctypes.addressof(room) + self._at, c_void_p()
        arrays = (c_void_p(encoded + TENSOR_MAP_BYTES + rank * offset) for offset in (0, 8, 16, 20))
        modes = map(c_int, (0, SWIZZLES[swizzle], L2_PROMOTION_256B, 0))
        arguments = c_void_p(encoded), c_int(ELEMENTS[itemsize]), c_int(rank), self._address, *arrays, *modes
        self._encode = functools.partial(libcuda().cuTensorMapEncodeTiled, *arguments)

    def of_layout(self, shape: Sizes, strides: Sizes, box: Sizes) -> Callable[[int], bytes]:
        """It encodes once for each address."""
        known, room, at, itemsize = dict[int, bytes](), self._room, self._at, self._itemsize
        sizes = *shape[::-1], *[stride * itemsize for stride in strides[::-1]], 0, *box[::-1], *[1] * len(box)
        is_small = self._is_faulty and _is_small(shape, strides, itemsize)

        def encode(address: int) -> bytes:
            self._sizes.pack_into(room, at + TENSOR_MAP_BYTES, *sizes)
            self._address.value = address
            if status := self._encode():
                checked_status(status, "encoding a tensor map")
            if is_small:
                c_ubyte.from_buffer(room, at + FAULTY_BIT // 8).value &= ~(1 << FAULTY_BIT % 8)
            encoded: bytes = remember(known, address, room[at : at + TENSOR_MAP_BYTES])
            return encoded

        return lambda address: known.get(address) or encode(address)


def _is_small(shape: Sizes, strides: Sizes, itemsize: int) -> bool:
    """Where axes overlap, the map does not tell how small the tensor is."""
    reach = 1 + sum((size - 1) * stride for size, stride in zip(shape, [*strides, 1], strict=True))
    return reach < math.prod(shape) or math.prod(shape) * itemsize < SMALL_BYTES
