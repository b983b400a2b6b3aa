"""Short ways to make and check tensors."""

import mmap

import pytest
import torch

from autotune.measure import gate

E4M3 = torch.float8_e4m3fn
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
MAP_NORESERVE = 0x4000


def ints(device, *values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def on(device, given):
    return {name: value.to(device) if torch.is_tensor(value) else value for name, value in given.items()}


def zeros(*shape, dtype=torch.bfloat16, device="cpu"):
    return torch.zeros(shape, dtype=dtype, device=device)


def whole_numbers(*size, dtype=torch.bfloat16, device="cpu"):
    """Small enough that float32 sums of their products are exact."""
    return torch.randint(-2, 3, size, device=device).to(dtype)


def unbacked(count):
    """Bytes that take memory only where they are touched."""
    return torch.frombuffer(mmap.mmap(-1, count, mmap.MAP_PRIVATE | MAP_NORESERVE), dtype=torch.uint8)


def require_right(outputs, expected):
    for name, answer in expected.items():
        gate.checked_error(name, answer.meant(outputs[name].to(answer.value.device)), answer)
