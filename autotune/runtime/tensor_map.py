"""The descriptors that a kernel's TMA copies take."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import torch
from cuda.bindings import driver as cu

from .driver import checked

MAX_CACHED_MAPS = 4096
TENSOR_MAP_BYTES = 128  # and its alignment

# NVIDIA's release notes: a Blackwell card can fault on the map of a small tensor that is not dense, unless bit 85 is 0.
BLACKWELL, SMALL_BYTES, FAULTY_BIT = range(100, 130), 128 << 10, 85

_ELEMENTS = {1: "UINT8", 2: "UINT16", 4: "UINT32"}  # a copy needs only the width


@functools.cache
def _encoder() -> Any:
    """cuda-bindings would encode into memory of its own, which it does not align as the driver requires."""
    return ctypes.CDLL("libcuda.so.1").cuTensorMapEncodeTiled


def _innermost_first(kind: Any, sizes: Sequence[int]) -> Any:
    return (kind * len(sizes))(*reversed(sizes))


class TensorMap:
    """Encodes the descriptor of one layout, once for each address. Sizes go outermost first, in elements."""

    def __init__(
        self, arch: int, shape: Sequence[int], strides: Sequence[int], box: Sequence[int], swizzle: int
    ) -> None:
        self._arch, self._shape, self._strides, self._box = arch, shape, strides, box
        self._swizzle = getattr(
            cu.CUtensorMapSwizzle, "CU_TENSOR_MAP_SWIZZLE_" + (f"{swizzle}B" if swizzle else "NONE")
        )
        self._encoded: dict[int, bytes] = {}

    def __call__(self, tensor: torch.Tensor) -> bytes:
        return self._encoded.get(tensor.data_ptr()) or self._encode(tensor)

    def _encode(self, tensor: torch.Tensor) -> bytes:
        address, width, room = tensor.data_ptr(), tensor.itemsize, ctypes.create_string_buffer(2 * TENSOR_MAP_BYTES)
        encoded = (ctypes.c_ubyte * TENSOR_MAP_BYTES).from_buffer(room, -ctypes.addressof(room) % TENSOR_MAP_BYTES)
        status = _encoder()(
            encoded,
            int(getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{_ELEMENTS[width]}")),
            len(self._shape),
            ctypes.c_void_p(address),
            _innermost_first(ctypes.c_uint64, self._shape),
            _innermost_first(ctypes.c_uint64, [stride * width for stride in self._strides]),
            _innermost_first(ctypes.c_uint32, self._box),
            _innermost_first(ctypes.c_uint32, [1] * len(self._shape)),
            int(cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
            int(self._swizzle),
            int(cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B),
            int(cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        )
        checked((cu.CUresult(status),), "encoding a tensor map")
        if self._arch in BLACKWELL and min(self._reach() * width, tensor.nbytes) < SMALL_BYTES:
            encoded[FAULTY_BIT // 8] &= ~(1 << FAULTY_BIT % 8)
        if len(self._encoded) >= MAX_CACHED_MAPS:
            self._encoded.clear()
        self._encoded[address] = bytes(encoded)
        return self._encoded[address]

    def _reach(self) -> int:
        """In elements. It is more than the tensor has where two axes of the map overlap."""
        return 1 + sum((size - 1) * stride for size, stride in zip(self._shape, [*self._strides, 1], strict=True))
