"""The CUDA driver's errors, version and contexts."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from typing import Any

from cuda.bindings import driver as cu

OLDEST_CUDA = 13  # that of the compiler which made the cubins
_UPDATE = "Update the driver to 580 or later. torch can stay as it is."


def checked(result: tuple[Any, ...], action: str) -> Any:
    status, *values = result
    if status:
        raise RuntimeError(f"{action} failed with {status.name}")
    return values[0] if len(values) == 1 else values


def checked_status(status: int, action: str) -> None:
    checked((cu.CUresult(status),), action)


@functools.cache
def libcuda() -> Any:
    """For calls whose arguments lie ready in our own memory. cuda-bindings would convert them each time."""
    return ctypes.CDLL("libcuda.so.1")


def supported_cuda() -> str:
    """The latest version of CUDA that the driver supports, which must be recent enough."""
    major, minor = divmod(checked(cu.cuDriverGetVersion(), "asking for the driver's version") // 10, 100)
    if major < OLDEST_CUDA:
        raise RuntimeError(f"the NVIDIA driver supports CUDA {major}.{minor}, and these kernels need 13.0. {_UPDATE}")
    return f"CUDA {major}.{minor}"


@functools.cache
def primary_context(index: int) -> Any:
    """The one that torch uses. Its green contexts can launch the kernels that are loaded into it."""
    supported_cuda()
    device = checked(cu.cuDeviceGet(index), "finding the GPU")
    return checked(cu.cuDevicePrimaryCtxRetain(device), "opening the GPU")


def ensure_context(index: int) -> None:
    """A thread that has only taken memory from torch's cache has none yet. One that has a context keeps it."""
    primary = primary_context(index)
    if not int(checked(cu.cuCtxGetCurrent(), "opening the GPU")):
        checked(cu.cuCtxSetCurrent(primary), "opening the GPU")


@contextlib.contextmanager
def inside(context: Any) -> Iterator[None]:
    checked(cu.cuCtxPushCurrent(context), "entering a context")
    try:
        yield
    finally:
        cu.cuCtxPopCurrent()


@contextlib.contextmanager
def beside_a_capture() -> Iterator[None]:
    """Lets this thread allocate. What earlier calls did not need may first be needed in a graph capture."""
    relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    mode = checked(cu.cuThreadExchangeStreamCaptureMode(relaxed), "setting the capture mode")
    try:
        yield
    finally:
        cu.cuThreadExchangeStreamCaptureMode(mode)
