"""Stands in for the CUDA driver. It takes cuda-bindings' own types, and keeps contexts as cuda.h describes them."""

import contextlib
import ctypes
import struct
from types import SimpleNamespace

import torch
from cuda.bindings import driver as cu

from autotune.runtime import driver, launcher, tensor_map

OK = cu.CUresult.CUDA_SUCCESS
PRIMARY = [100, 101]  # by GPU
GREEN, GREEN_STREAM, SIDE_STREAM = 200, 7, 8  # the context is a part of GPU 0, with no room for a large cluster
CACHES = driver.primary_context, launcher._load, launcher._parameter_sizes, launcher.load_kernels, launcher.card


def untyped(function, *parameters):
    """As the functions of a library are, which convert each argument by its own type."""
    callback = ctypes.CFUNCTYPE(ctypes.c_int, *parameters)(function)
    found = ctypes.CDLL(None)._FuncPtr(ctypes.cast(callback, ctypes.c_void_p).value)
    found.callback = callback
    return found


def attributes_of(config):
    """By their ids. cuda-bindings reads each, but gives a configuration only the attributes that it has set itself."""
    [first] = struct.unpack_from("40xQ", ctypes.string_at(config.getPtr(), 48))
    listed = (cu.CUlaunchAttribute(first + i * 72) for i in range(config.numAttrs))
    return {one.id.name.removeprefix("CU_LAUNCH_ATTRIBUTE_"): one.value for one in listed}


class FakeDriver:
    """Every kernel has one parameter, a pointer."""

    def __init__(self, gpu):
        self.gpu, self.version, self.stack, self.stream, self.index = gpu, 13000, [], 0, 0
        self.pinned, self.opted_in = [], set()
        self.loads, self.launches, self.failures, self.questions, self.maps = [], [], [], 0, []

    @contextlib.contextmanager
    def installed(self, monkeypatch):
        for name in vars(FakeDriver):
            if name.startswith("cu"):
                assert hasattr(cu, name)
                monkeypatch.setattr(cu, name, getattr(self, name))
        number, pointer = ctypes.c_int, ctypes.c_void_p
        sizes, box = ctypes.POINTER(ctypes.c_uint64), ctypes.POINTER(ctypes.c_uint32)
        library = SimpleNamespace(
            cuTensorMapEncodeTiled=untyped(
                self.encode, pointer, number, number, pointer, sizes, sizes, box, box, *[number] * 4
            ),
            cuLaunchKernelEx=untyped(self.launch, *[pointer] * 4),
            cuOccupancyMaxActiveClusters=untyped(self.count_clusters, ctypes.POINTER(number), pointer, pointer),
        )
        for module in (launcher, tensor_map):
            monkeypatch.setattr(module, "libcuda", lambda: library)
        monkeypatch.setattr(torch._C._dynamo.guards, "_empty_strided_cuda", lambda *a: torch.empty(a[0], dtype=a[2]))
        monkeypatch.setattr(launcher, "REPORTS", {})
        monkeypatch.setattr(launcher, "describe_gpu", lambda _: self.gpu)
        monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: self.stream, raising=False)
        answers = {"is_available": lambda: True, "device_count": lambda: 1, "current_device": lambda: self.index}
        for name, answer in (answers | {"device": lambda _: contextlib.nullcontext()}).items():
            monkeypatch.setattr(torch.cuda, name, answer)
        for cache in CACHES:
            cache.cache_clear()
        yield self
        for cache in CACHES:
            cache.cache_clear()

    def fail(self, name, *values):
        self.failures.append(name)
        return getattr(cu.CUresult, f"CUDA_ERROR_{name}"), *values

    def context_of(self, stream):
        return {GREEN_STREAM: GREEN, SIDE_STREAM: PRIMARY[0]}[int(stream)] if int(stream) else self.stack[-1]

    def fits(self, function, config):
        cluster = attributes_of(config).get("CLUSTER_DIMENSION")
        is_roomy = function in self.opted_in and self.context_of(config.hStream) != GREEN
        return not cluster or cluster.clusterDim.x <= 8 or is_roomy

    def cuOccupancyMaxActiveBlocksPerMultiprocessor(self, function, threads, shared):
        return OK, 2048 // threads

    def cuCtxGetDevResource(self, context, kind):
        resource = cu.CUdevResource()
        resource.sm.smCount = 8 if int(context) == GREEN else self.gpu.sms
        return OK, resource

    def cuDriverGetVersion(self):
        return OK, self.version

    def cuDeviceGet(self, index):
        return OK, cu.CUdevice(index)

    def cuDevicePrimaryCtxRetain(self, device):
        return OK, cu.CUcontext(PRIMARY[int(device)])

    def cuCtxGetCurrent(self):
        return OK, cu.CUcontext(self.stack[-1] if self.stack else 0)

    def cuCtxSetCurrent(self, context):
        self.stack[-1:] = [int(context)]
        return (OK,)

    def cuCtxPushCurrent(self, context):
        self.stack.append(int(context))
        return (OK,)

    def cuCtxPopCurrent(self):
        return OK, cu.CUcontext(self.stack.pop())

    def cuStreamGetCtx(self, stream):
        return OK, cu.CUcontext(self.context_of(stream))

    def cuThreadExchangeStreamCaptureMode(self, mode):
        return OK, mode

    def cuMemHostAlloc(self, size, flags):
        self.pinned.append(ctypes.create_string_buffer(size))
        return OK, ctypes.addressof(self.pinned[-1])

    def cuModuleLoadData(self, image):
        self.loads.append((image, self.stack[-1]))
        return OK, image

    def cuModuleGetFunction(self, module, name):
        return OK, len(self.loads)

    def cuFuncGetAttribute(self, attribute, function):
        return OK, 0

    def cuFuncSetAttribute(self, function, attribute, value):
        if attribute == attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED:
            self.opted_in.add(function)
        return (OK,)

    def cuFuncGetParamInfo(self, function, position):
        return self.fail("INVALID_VALUE", None, None) if position else (OK, 0, 8)

    def count_clusters(self, count, function, config):
        self.questions += 1
        count[0] = self.fits(function, cu.CUlaunchConfig(config))
        return OK

    def launch(self, config, function, parameters, extra):
        config = cu.CUlaunchConfig(config)
        if not self.fits(function, config):
            return self.fail("INVALID_CLUSTER_SIZE")[0]
        self.launches.append((config.gridDimX, int(config.hStream)))
        self.last, self.argument = config, ctypes.POINTER(ctypes.c_uint64).from_address(parameters)[0]
        return OK

    def encode(self, to, dtype, rank, address, shape, strides, box, steps, *modes):
        self.maps.append((to, dtype, address, shape[:rank], strides[: rank - 1], box[:rank], steps[:rank], modes))
        ctypes.memset(to, 0xFF, 128)
        return 0 if address % 16 == 0 else 1
