"""Starts cubins, Triton's and NVRTC's alike, through the CUDA driver API."""

import contextlib
import ctypes
import functools
import itertools
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from ctypes import byref, c_void_p
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver as cu

from . import cublas
from .cubin import parameter_count
from .driver import beside_a_capture, checked, checked_status, ensure_context, inside, libcuda, primary_context
from .plans import Unfit
from .promises import REPORTS, Reports
from .selection import Gpu
from .symbols import Number, Symbol, Trace
from .tensor_map import TENSOR_MAP_BYTES, TensorMap

PORTABLE_CLUSTER = 8  # blocks; a kernel has to opt in to more, and not every part of a GPU has room for them

# From cuda.h: a CUlaunchConfig's fields, its stream's place among them and in bytes,
# and a CUlaunchAttribute whose value is up to three numbers.
CONFIG, STREAM, STREAM_AT, ATTRIBUTE = (*"IIIIII", "I4x", "Q", "Q", "I4x"), 7, 32, "I4x3I52x"
COOPERATIVE, CLUSTER_DIMENSION, PROGRAMMATIC_STREAM_SERIALIZATION = 2, 4, 6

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


def _pinned_reports(index: int) -> Reports:
    """Their memory is never freed, as a captured graph may still write there."""
    flags = cu.CU_MEMHOSTALLOC_PORTABLE | cu.CU_MEMHOSTALLOC_DEVICEMAP
    with inside(primary_context(index)), beside_a_capture():
        return Reports(int(checked(cu.cuMemHostAlloc(Reports.SIZE, flags), "pinning memory")))


class Launch:
    """One entry point with its grid. It owns its argument buffer, so it belongs to one thread."""

    def __init__(
        self, cubin: Path, index: int, grid: Sequence[Number], threads: Number, shared: Number = 0,
        chained: bool = False, cluster: Number = 1, cooperative: bool = False,
    ) -> None:  # fmt: skip
        self._name, self._function, self._sizes = cubin.stem, _load(cubin, index), _parameter_sizes(cubin, index)
        self._is_large, self._is_cooperative = (cluster := int(cluster)) > PORTABLE_CLUSTER, cooperative
        self.may_not_fit, self._roomy_streams = self._is_large or cooperative, set[int]()
        if self.may_not_fit:
            threads, shared = int(threads), int(shared)  # so that one answer holds for a stream
        if cooperative:
            grid = [*map(int, grid)]
        if self._is_large:
            allowed = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
            checked(cu.cuFuncSetAttribute(self._function, allowed, 1), "allowing a large cluster")
        attributes = [
            *[struct.pack(ATTRIBUTE, PROGRAMMATIC_STREAM_SERIALIZATION, 1, 0, 0)] * chained,
            *[struct.pack(ATTRIBUTE, CLUSTER_DIMENSION, cluster, 1, 1)] * (cluster > 1),
            *[struct.pack(ATTRIBUTE, COOPERATIVE, 1, 0, 0)] * cooperative,
        ]
        self._attributes = ctypes.create_string_buffer(b"".join(attributes))
        self._config = [
            *(*grid, 1, 1)[:3],
            threads,
            1,
            1,
            shared,
            0,
            ctypes.addressof(self._attributes),
            len(attributes),
        ]

    def write(self, trace: Trace, stream: Number, *arguments: Any) -> None:
        """The buffer has the configuration, the arguments that are Symbols, and the others. A run packs what lies from
        the first Symbol to the last, and `struct` refuses a number too large for its slot."""
        order = sorted(range(len(arguments)), key=lambda i: not isinstance(arguments[i], Symbol))
        codes = [*CONFIG, *map(self._codes(arguments).__getitem__, order)]
        values = [*self._config[:STREAM], stream, *self._config[STREAM + 1 :], *(arguments[i] for i in order)]
        starts = list(itertools.accumulate((struct.calcsize(f"={code}") for code in codes), initial=0))
        self._buffer = buffer = ctypes.create_string_buffer(starts[-1])
        places = dict(zip(order, starts[len(CONFIG) :], strict=False))
        pointers = (c_void_p * (len(order) + 1))(*(ctypes.addressof(buffer) + places[i] for i in range(len(order))))
        changing = [i for i, value in enumerate(values) if isinstance(value, Symbol)] or [STREAM]
        part = slice(changing[0], changing[-1] + 1)
        for i in (*range(part.start), *range(part.stop, len(values))):
            struct.pack_into(f"={codes[i]}", buffer, starts[i], values[i])
        trace.do(struct.Struct(f"={''.join(codes[part])}").pack_into, buffer, starts[part.start], *values[part])
        if self.may_not_fit:
            trace.write("if {0} not in {1}: {2}({0})", stream, self._roomy_streams, self._require_room)
        start = libcuda().cuLaunchKernelEx, byref(buffer), c_void_p.from_param(int(self._function)), byref(pointers)
        trace.write("if status := {}({}, {}, {}, None): {}(status, {})", *start, self._fail, stream)

    def _codes(self, arguments: Sequence[Any]) -> list[str]:
        """Checks the arguments against the cubin."""
        examples = (argument.value if isinstance(argument, Symbol) else argument for argument in arguments)
        kinds = [float if isinstance(one, float) else bytes if isinstance(one, bytes) else int for one in examples]
        codes = [_PACKING.get(pair, "") for pair in zip(kinds, self._sizes, strict=False)]
        if len(kinds) != len(self._sizes) or not all(codes):
            passed = ", ".join(kind.__name__ for kind in kinds)
            raise RuntimeError(f"{self._name} has parameters of {self._sizes} bytes, but its plan passes {passed}")
        return codes

    def _fail(self, status: int, stream: int) -> None:
        """The default stream is that of whichever context is current, so an earlier answer may no longer hold."""
        if self.may_not_fit:
            self._require_room(stream)
        checked_status(status, f"launching {self._name}")

    def _require_room(self, stream: int) -> None:
        self._roomy_streams.discard(stream)
        context = checked(cu.cuStreamGetCtx(stream), "finding a stream's context")
        with inside(context):  # the stream itself may be capturing, so ask its context
            if self._is_large and not self._fits_a_cluster():
                message = f"the SMs of this stream have no room for a cluster of {self._name}"
                raise Unfit(message, "a stream with room for its cluster")
            if self._is_cooperative and not self._fits_the_grid(context):
                message = f"the SMs of this stream have no room for all blocks of {self._name} at once"
                raise Unfit(message, "a stream with room for its whole grid")
        self._roomy_streams.add(stream)

    def _fits_a_cluster(self) -> bool:
        config, clusters = ctypes.create_string_buffer(self._buffer.raw), ctypes.c_int()
        struct.pack_into("Q", config, STREAM_AT, 0)
        status = libcuda().cuOccupancyMaxActiveClusters(byref(clusters), c_void_p(int(self._function)), config)
        if status != cu.CUresult.CUDA_ERROR_INVALID_CLUSTER_SIZE:
            checked_status(status, "fitting a cluster")
        return bool(not status and clusters.value)

    def _fits_the_grid(self, context: Any) -> bool:
        *grid, threads, _, _, shared = self._config[:STREAM]
        each = checked(
            cu.cuOccupancyMaxActiveBlocksPerMultiprocessor(self._function, threads, shared), "fitting a grid"
        )
        own = checked(cu.cuCtxGetDevResource(context, cu.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM), "counting SMs")
        return bool(math.prod(grid) <= each * own.sm.smCount)


class Card:
    """What a program asks of one GPU."""

    require_multipliable = staticmethod(cublas.require_multipliable)

    def __init__(self, index: int) -> None:
        self.index, self.gpu, self.has_others = index, describe_gpu(index), torch.cuda.device_count() > 1
        self.current_stream = torch._C._cuda_getCurrentRawStream
        self.empty = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]  # as Inductor does
        self.tensor_map = functools.partial(TensorMap, self.gpu.arch)
        self.multiplier = functools.partial(cublas.multiplier, index)
        self.reports = REPORTS.get(index) or REPORTS.setdefault(index, _pinned_reports(index))

    def runs(self, op: str) -> bool:
        return True

    def scratch(self, size: int) -> torch.Tensor:
        """From torch's allocator, so it belongs to this stream, or to the graph being captured."""
        tensor: torch.Tensor = self.empty((size,), (1,), torch.uint8)
        return tensor

    @contextlib.contextmanager
    def current(self, kernels: Path) -> Iterator[None]:
        """For binding one of those kernels."""
        with torch.cuda.device(self.index):
            ensure_context(self.index)
            load_kernels(kernels, self.index)
            yield

    def on_this(self, run: Callable[..., Any]) -> Callable[..., Any]:
        index, current = self.index, torch._C._cuda_getDevice

        def run_on_its_device(*arguments: Any) -> Any:
            if current() == index:
                return run(*arguments)
            with torch.cuda.device(index):
                return run(*arguments)

        return run_on_its_device

    def launch(self, cubin: Path, grid: Sequence[Number], **geometry: Any) -> Launch:
        return Launch(cubin, self.index, grid, **geometry)


card = functools.cache(Card)
