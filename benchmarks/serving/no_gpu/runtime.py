"""Stands in for the CUDA driver, and for the streams, events and memory counters of `torch.cuda`."""

import contextlib
import ctypes
import importlib.util
import os
import subprocess
import sys
import tempfile
from types import SimpleNamespace
from typing import Any, Self

import torch

from . import graphs, interpreter

MEMORY = 2**30
EXTENSIONS = (
    "_C_stable_libtorch", "_moe_C_stable_libtorch", "_flashmla_C", "_flashmla_extension_C",
    "vllm_flash_attn._vllm_fa3_C", "cumem_allocator",
)  # fmt: skip
PROPERTIES = SimpleNamespace(
    name="No GPU", major=9, minor=0, multi_processor_count=132, total_memory=MEMORY, is_integrated=False,
    shared_memory_per_block_optin=232448, warp_size=32,
)  # fmt: skip


def returning(value: Any = None) -> Any:
    """Each is a function of its own, because torch.compile tells torch's functions apart by identity."""
    return lambda *args, **kwargs: value


class Done:
    """A stream or an event. All work is done by the time that it has been launched."""

    cuda_stream, device = 0, torch.device("cpu")
    record = wait = synchronize = wait_stream = wait_event = __exit__ = returning()
    query, elapsed_time = returning(True), returning(0.0)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __enter__(self) -> Self:
        return self

    def record_event(self, event: Any = None) -> Any:
        return event or Done()

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, 0


def load_extensions() -> None:
    """They declare vLLM's compiled operators. They link to the driver but call it late, so an empty library will do."""
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/libcuda.so.1"
        subprocess.run(["cc", "-shared", "-Wl,-soname,libcuda.so.1", "-x", "c", os.devnull, "-o", library], check=True)
        ctypes.CDLL(library)
    root, flags = importlib.import_module("vllm").__path__[0], sys.getdlopenflags()
    sys.setdlopenflags(os.RTLD_LAZY)
    try:
        for name in (f"vllm.{name}" for name in EXTENSIONS):
            spec = importlib.util.spec_from_file_location(name, f"{root}/{name[5:].replace('.', '/')}.abi3.so")
            assert spec
            sys.modules[name] = importlib.util.module_from_spec(spec)
    finally:
        sys.setdlopenflags(flags)


def pretend() -> None:
    importlib.import_module("torch._dynamo")  # it must see the real torch.cuda, with no card
    load_extensions()
    interpreter.adapt()
    stream, nothing = Done(), contextlib.nullcontext()
    both = {
        "synchronize": None, "empty_cache": None, "set_stream": None, "current_stream": stream, "memory_stats": {},
        "reset_peak_memory_stats": None, "memory_reserved": 0, "memory_allocated": 0, "max_memory_allocated": 0,
        "max_memory_reserved": 0,
    }  # fmt: skip
    cuda = {
        "stream": nothing, "default_stream": stream, "graph_pool_handle": (0, 0), "get_device_capability": (9, 0),
        "get_device_properties": PROPERTIES, "mem_get_info": (MEMORY, MEMORY), "current_blas_handle": 0,
    }  # fmt: skip
    accelerator = {
        "get_memory_info": (MEMORY, MEMORY), "set_device_index": None, "current_device_index": 0,
        "empty_host_cache": None, "device_index": nothing,
    }  # fmt: skip
    for module, answers in ((torch.cuda, both | cuda), (torch.accelerator, both | accelerator)):
        vars(module).update({name: returning(answer) for name, answer in answers.items()})
    vars(torch).update(Stream=Done, Event=Done)
    vars(torch.cuda).update(Stream=Done, Event=Done, CUDAGraph=graphs.Graph, graph=graphs.capture)
    torch.cuda.is_current_stream_capturing = lambda: graphs.Graph.capturing is not None
    torch.Tensor.record_stream, torch.Tensor.pin_memory = returning(), lambda tensor: tensor
