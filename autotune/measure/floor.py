"""The time that no kernel can beat: only reading the largest input, or the tensor cores at their top clock."""

from pathlib import Path

import torch
from torch import Tensor

from ..ops.problem import Function, Problem
from ..runtime.launcher import Device, describe_gpu

THREADS, VECTORS_PER_BLOCK = 256, 1024  # as in common/read.cu

# Dense 16-bit FLOPs an SM does in a cycle. An unlisted card gets the most, which keeps the floor a floor.
FLOPS_PER_CYCLE = {80: 2048, 86: 1024, 89: 1024, 90: 4096, 100: 8192, 120: 1024}


def compute_floor_us(flops: int) -> float:
    gpu, kilohertz = describe_gpu(0), torch.cuda.get_device_properties(0).clock_rate
    per_cycle = FLOPS_PER_CYCLE.get(gpu.arch, max(FLOPS_PER_CYCLE.values()))
    return float(1e3 * flops / (per_cycle * gpu.sms * kilohertz))


def reader(problem: Problem, folder: Path, size: int) -> Function:
    """Reads the `size` bytes of a problem's streamed input, with the kernel in `folder`."""
    vectors = size // 16
    read = Device(folder, 0).launch("read", [max(1, -(-vectors // VECTORS_PER_BLOCK))], THREADS)

    def function(**tensors: Tensor) -> None:
        read(problem.streamed(tensors).data_ptr(), vectors, 0)

    return function
