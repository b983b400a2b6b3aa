"""The time that no kernel can beat: only reading the largest input, or the tensor cores at their top clock."""

import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..ops.problem import Function
from ..runtime.launcher import card, describe_gpu
from ..runtime.symbols import Trace

THREADS, VECTORS_PER_BLOCK = 256, 1024  # as in common/read.cu

# Dense 16-bit FLOPs an SM does in a cycle. An unlisted card gets the most, which keeps the floor a floor.
FLOPS_PER_CYCLE = {80: 2048, 86: 1024, 89: 1024, 90: 4096, 100: 8192, 120: 1024}


def compute_floor_us(flops: int) -> float:
    gpu, kilohertz = describe_gpu(0), torch.cuda.get_device_properties(0).clock_rate
    per_cycle = FLOPS_PER_CYCLE.get(gpu.arch, max(FLOPS_PER_CYCLE.values()))
    return float(1e3 * flops / (per_cycle * gpu.sms * kilohertz))


def reader(folder: Path) -> Function:
    """Reads as many bytes as `source` has, from where it starts, with the kernel in `folder`."""
    own = card(0)

    @functools.cache
    def bind(vectors: int) -> Any:
        trace, grid = Trace(), [max(1, -(-vectors // VECTORS_PER_BLOCK))]
        with own.current(folder):
            launch = own.launch(folder / "read.cubin", grid, threads=THREADS)
        launch.write(trace, trace.parameter(), trace.parameter(), vectors, 0)
        return trace.compile("read")()

    def read(source: Tensor) -> None:
        bound = bind(source.nbytes // 16)
        bound[0](bound, own.current_stream(0), source.data_ptr())

    return read
