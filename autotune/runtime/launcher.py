"""Starts cubins, Triton's and NVRTC's alike, through the CUDA driver API."""

import contextlib
import ctypes
import functools
import itertools
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver as cu

from .arguments import DTYPES
from .cubin import parameter_count
from .driver import checked, ensure_context, inside, primary_context
from .plans import ClusterTooLarge
from .promises import Reports
from .selection import Gpu
from .tensor_map import TENSOR_MAP_BYTES, TensorMap

PORTABLE_CLUSTER = 8  # blocks; a kernel has to opt in to more, and not every part of a GPU has room for them

_PACKING = {(int, 4): "i", (int, 8): "q", (float, 4): "f", (bytes, TENSOR_MAP_BYTES): f"{TENSOR_MAP_BYTES}s"}


@functools.cache
def describe_gpu(index: int) -> Gpu:
    card: Any = torch.cuda.get_device_properties(index)
    return Gpu(card.name, 10 * card.major + card.minor, card.multi_processor_count, card.shared_memory_per_block_optin)


@functools.cache
def _load(cubin: Path, index: int) -> Any:
    """The function. It is never unloaded, as a captured graph may still use it."""
    attribute = cu.CUfunction_attribute
    static, dynamic = (
        attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES,
        attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
    )
    with inside(primary_context(index)):
        module = checked(cu.cuModuleLoadData(cubin.read_bytes()), f"loading {cubin}")
        function = checked(cu.cuModuleGetFunction(module, cubin.stem.encode()), f"finding {cubin.stem} in {cubin}")
        taken = checked(cu.cuFuncGetAttribute(static, function), "reading a kernel")
        limit = describe_gpu(index).shared_bytes_per_block - taken
        checked(cu.cuFuncSetAttribute(function, dynamic, limit), "allowing shared memory")
    return function


@functools.cache
def load_kernels(kernels: Path, index: int) -> None:
    """All that a package has for this GPU. Loading one later could wait for every stream, in the midst of serving."""
    for cubin in kernels.glob(f"sm_{describe_gpu(index).arch}/*/*/*.cubin"):
        _load(cubin, index)


@functools.cache
def _parameter_sizes(cubin: Path, index: int) -> list[int]:
    function, count = _load(cubin, index), parameter_count(cubin.read_bytes(), cubin.stem)
    return [checked(cu.cuFuncGetParamInfo(function, position), "reading a kernel")[1] for position in range(count)]


@contextlib.contextmanager
def _beside_a_capture() -> Iterator[None]:
    """Lets this thread allocate. What earlier calls did not need may first be needed in a graph capture."""
    relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    mode = checked(cu.cuThreadExchangeStreamCaptureMode(relaxed), "setting the capture mode")
    try:
        yield
    finally:
        cu.cuThreadExchangeStreamCaptureMode(mode)


def pinned_reports(index: int) -> Reports:
    """Their memory is never freed, as a captured graph may still write there."""
    flags = cu.CU_MEMHOSTALLOC_PORTABLE | cu.CU_MEMHOSTALLOC_DEVICEMAP
    with inside(primary_context(index)), _beside_a_capture():
        return Reports(int(checked(cu.cuMemHostAlloc(Reports.SIZE, flags), "pinning memory")))


class Launch:
    """One entry point with its grid. It owns its argument buffer, so it belongs to one thread."""

    def __init__(
        self, cubin: Path, index: int, grid: Sequence[int], threads: int, shared: int, chained: bool, cluster: int = 1
    ) -> None:
        self._name, self._index = cubin.stem, index
        self._function, self._sizes = _load(cubin, index), _parameter_sizes(cubin, index)
        self._buffer = ctypes.create_string_buffer(sum(self._sizes))
        addresses = itertools.accumulate(self._sizes, initial=ctypes.addressof(self._buffer))
        self._pointers = (ctypes.c_void_p * (len(self._sizes) + 1))(*addresses)
        self._address = ctypes.addressof(self._pointers)
        self._pack: Callable[..., None] | None = None
        self._config = config = cu.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = (*grid, 1, 1)[:3]
        config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
        config.sharedMemBytes = shared
        self._stream: int | None = None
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
        if attributes:
            config.attrs, config.numAttrs = attributes, len(attributes)

    def __call__(self, *arguments: int | float | bytes) -> None:
        pack = self._pack or self._match(arguments)
        pack(self._buffer, 0, *arguments)
        stream = torch._C._cuda_getCurrentRawStream(self._index)
        if stream != self._stream:
            self._move_to(stream)
        result = cu.cuLaunchKernelEx(self._config, self._function, self._address, 0)
        if result[0]:
            self._fail(result)

    def _move_to(self, stream: int) -> None:
        self._config.hStream = self._stream = stream

    def _fail(self, result: tuple[Any, ...]) -> None:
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


class LargeClusterLaunch(Launch):
    """Raises ClusterTooLarge, with nothing launched, where the current stream has no room for one cluster."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        allowed = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
        checked(cu.cuFuncSetAttribute(self._function, allowed, 1), "allowing a large cluster")
        self._roomy_streams: set[int] = set()

    def _move_to(self, stream: int) -> None:
        if stream not in self._roomy_streams:
            self._require_room(stream)
        super()._move_to(stream)

    def _fail(self, result: tuple[Any, ...]) -> None:
        """The default stream is that of whichever context is current, so an earlier answer may no longer hold."""
        self._require_room(self._stream or 0)
        super()._fail(result)

    def _require_room(self, stream: int) -> None:
        self._roomy_streams.discard(stream)
        self._stream, self._config.hStream = None, 0  # the stream itself may be capturing, so ask its context
        with inside(checked(cu.cuStreamGetCtx(stream), "finding a stream's context")):
            result = cu.cuOccupancyMaxActiveClusters(self._function, self._config)
        if result[0] == cu.CUresult.CUDA_ERROR_INVALID_CLUSTER_SIZE or not checked(result, "fitting a cluster"):
            raise ClusterTooLarge(f"the SMs of this stream have no room for a cluster of {self._name}")
        self._roomy_streams.add(stream)


class Device:
    """What a launch plan asks of the GPU. `folder` holds the plan's cubins."""

    reports: Mapping[str, int]  # the address of each promise's word, by its name

    def __init__(self, folder: Path, index: int, vendor: Callable[..., None] | None = None) -> None:
        self.folder, self.index, self._vendor = folder, index, vendor
        self.has_large_cluster = False
        ensure_context(index)

    @property
    def vendor(self) -> Callable[..., None] | None:
        """Starts cuBLAS, which allocates."""
        with _beside_a_capture():
            torch.cuda.current_blas_handle()
        return self._vendor

    def launch(
        self, entry: str, grid: Sequence[int], threads: int, shared: int = 0, chained: bool = False, cluster: int = 1
    ) -> Launch:
        self.has_large_cluster |= cluster > PORTABLE_CLUSTER
        kind = LargeClusterLaunch if cluster > PORTABLE_CLUSTER else Launch
        return kind(self.folder / f"{entry}.cubin", self.index, grid, threads, shared, chained, cluster)

    def tensor_map(self, shape: Sequence[int], strides: Sequence[int], box: Sequence[int], swizzle: int) -> TensorMap:
        return TensorMap(describe_gpu(self.index).arch, shape, strides, box, swizzle)

    def scratch(self, shape: Sequence[int], dtype: str) -> torch.Tensor:
        """From torch's allocator, so it belongs to this stream, or to the graph being captured."""
        return torch.empty(shape, dtype=DTYPES[dtype], device=self.index)
