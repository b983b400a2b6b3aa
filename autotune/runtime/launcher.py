"""Starts cubins, Triton's and NVRTC's alike, through the CUDA driver API."""

import ctypes
import functools
import itertools
import struct
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver as cu

from .arguments import DTYPES
from .selection import Gpu

MAX_CACHED_MAPS = 4096
TENSOR_MAP_BYTES = 128
PORTABLE_CLUSTER = 8  # blocks; a kernel has to opt in to more

_PACKING = {(int, 4): "i", (int, 8): "q", (float, 4): "f", (bytes, TENSOR_MAP_BYTES): f"{TENSOR_MAP_BYTES}s"}
_ELEMENTS = {1: "UINT8", 2: "UINT16", 4: "UINT32"}  # a copy needs only the width


def checked(result: tuple[Any, ...], action: str) -> Any:
    status, *values = result
    if status:
        raise RuntimeError(f"{action} failed with {status.name}")
    return values[0] if len(values) == 1 else values


@functools.cache
def describe_gpu(index: int) -> Gpu:
    card: Any = torch.cuda.get_device_properties(index)
    return Gpu(card.name, 10 * card.major + card.minor, card.multi_processor_count, card.shared_memory_per_block_optin)


@functools.cache
def _context(index: int) -> Any:
    device = checked(cu.cuDeviceGet(index), "finding the GPU")
    return checked(cu.cuDevicePrimaryCtxRetain(device), "opening the GPU")


@functools.cache
def _load(cubin: Path, index: int) -> tuple[Any, list[int]]:
    """The function and its parameters' sizes. It is never unloaded, as a captured graph may still use it."""
    module = checked(cu.cuModuleLoadData(cubin.read_bytes()), f"loading {cubin}")
    function = checked(cu.cuModuleGetFunction(module, cubin.stem.encode()), f"finding {cubin.stem} in {cubin}")
    attribute = cu.CUfunction_attribute
    static = checked(cu.cuFuncGetAttribute(attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function), "reading a kernel")
    limit = describe_gpu(index).shared_bytes_per_block - static
    dynamic = attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    checked(cu.cuFuncSetAttribute(function, dynamic, limit), "allowing shared memory")
    parameters = (cu.cuFuncGetParamInfo(function, position) for position in itertools.count())
    return function, [size for _, _, size in itertools.takewhile(lambda info: not info[0], parameters)]


class Launch:
    """One entry point with its grid. It owns its argument buffer, so it belongs to one thread."""

    def __init__(
        self, cubin: Path, index: int, grid: Sequence[int], threads: int, shared: int, chained: bool, cluster: int = 1
    ) -> None:
        self._name, self._index = cubin.stem, index
        self._function, self._sizes = _load(cubin, index)
        self._buffer = ctypes.create_string_buffer(sum(self._sizes))
        addresses = itertools.accumulate(self._sizes, initial=ctypes.addressof(self._buffer))
        self._pointers = (ctypes.c_void_p * (len(self._sizes) + 1))(*addresses)
        self._address = ctypes.addressof(self._pointers)
        self._pack: Callable[..., None] | None = None
        self._config = config = cu.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = (*grid, 1, 1)[:3]
        config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
        config.sharedMemBytes = shared
        self._stream = 0
        attributes = []
        if chained:
            overlap = cu.CUlaunchAttribute()
            overlap.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            overlap.value.programmaticStreamSerializationAllowed = 1
            attributes.append(overlap)
        if cluster > 1:
            blocks = cu.CUlaunchAttribute()
            blocks.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            blocks.value.clusterDim.x, blocks.value.clusterDim.y, blocks.value.clusterDim.z = cluster, 1, 1
            attributes.append(blocks)
        if cluster > PORTABLE_CLUSTER:
            allowed = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
            checked(cu.cuFuncSetAttribute(self._function, allowed, 1), "allowing a large cluster")
        if attributes:
            config.attrs, config.numAttrs = attributes, len(attributes)

    def __call__(self, *arguments: int | float | bytes) -> None:
        pack = self._pack or self._match(arguments)
        pack(self._buffer, 0, *arguments)
        stream = torch._C._cuda_getCurrentRawStream(self._index)
        if stream != self._stream:
            self._config.hStream = self._stream = stream
        result = cu.cuLaunchKernelEx(self._config, self._function, self._address, 0)
        if result[0]:
            checked(result, f"launching {self._name}")

    def _match(self, arguments: Sequence[int | float | bytes]) -> Callable[..., None]:
        """Checks the arguments against the cubin. From then on `struct` refuses a number too large for its slot."""
        kinds = [int if isinstance(argument, int) else type(argument) for argument in arguments]
        codes = [_PACKING.get(pair, "") for pair in zip(kinds, self._sizes, strict=False)]
        if len(kinds) != len(self._sizes) or not all(codes):
            passed = ", ".join(kind.__name__ for kind in kinds)
            raise RuntimeError(f"{self._name} has parameters of {self._sizes} bytes, but its plan passes {passed}")
        self._pack = struct.Struct("=" + "".join(codes)).pack_into
        return self._pack


class TensorMap:
    """Encodes the TMA descriptor of one layout, once for each address. Sizes go outermost first, in elements."""

    def __init__(self, shape: Sequence[int], strides: Sequence[int], box: Sequence[int], swizzle: int) -> None:
        self._shape, self._strides, self._box = shape, strides, box
        self._swizzle = getattr(
            cu.CUtensorMapSwizzle, "CU_TENSOR_MAP_SWIZZLE_" + (f"{swizzle}B" if swizzle else "NONE")
        )
        self._encoded: dict[int, bytes] = {}

    def __call__(self, tensor: torch.Tensor) -> bytes:
        return self._encoded.get(tensor.data_ptr()) or self._encode(tensor.data_ptr(), tensor.itemsize)

    def _encode(self, address: int, width: int) -> bytes:
        result = cu.cuTensorMapEncodeTiled(
            getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{_ELEMENTS[width]}"),
            len(self._shape),
            address,
            [cu.cuuint64_t(size) for size in reversed(self._shape)],
            [cu.cuuint64_t(stride * width) for stride in reversed(self._strides)],
            [cu.cuuint32_t(size) for size in reversed(self._box)],
            [cu.cuuint32_t(1)] * len(self._shape),
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            self._swizzle,
            cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        encoded = checked(result, "encoding a tensor map")
        if len(self._encoded) >= MAX_CACHED_MAPS:
            self._encoded.clear()
        self._encoded[address] = ctypes.string_at(encoded.getPtr(), TENSOR_MAP_BYTES)
        return self._encoded[address]


class Device:
    """What a launch plan asks of the GPU. `folder` holds the plan's cubins."""

    tensor_map = TensorMap

    def __init__(self, folder: Path, index: int, vendor: Callable[..., None] | None = None) -> None:
        self.folder, self.index, self._vendor = folder, index, vendor
        # A thread that has only taken memory from torch's cache has no current context yet.
        checked(cu.cuCtxSetCurrent(_context(index)), "opening the GPU")

    @property
    def vendor(self) -> Callable[..., None] | None:
        """Starts cuBLAS, which allocates. A call that earlier sizes did not need may first come in a graph capture."""
        relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        mode = checked(cu.cuThreadExchangeStreamCaptureMode(relaxed), "starting cuBLAS")
        try:
            torch.cuda.current_blas_handle()
        finally:
            cu.cuThreadExchangeStreamCaptureMode(mode)
        return self._vendor

    def launch(
        self, entry: str, grid: Sequence[int], threads: int, shared: int = 0, chained: bool = False, cluster: int = 1
    ) -> Launch:
        return Launch(self.folder / f"{entry}.cubin", self.index, grid, threads, shared, chained, cluster)

    def scratch(self, shape: Sequence[int], dtype: str) -> torch.Tensor:
        """From torch's allocator, so it belongs to this stream, or to the graph being captured."""
        return torch.empty(shape, dtype=DTYPES[dtype], device=self.index)
