"""The code in docs/engine-calls.md by its heading, and tensors with an engine's strides."""

import re
from pathlib import Path

import torch

from autotune.measure.gate import poison

PAGE = Path(__file__).parents[2] / "docs" / "engine-calls.md"
SNIPPETS = dict(re.findall(r"^### ([^\n]+)\n(?:(?!^#).)*?^```python\n(.*?)^```", PAGE.read_text(), re.M | re.S))
H = 16


def called_operations():
    return sorted(set(re.findall(r"mla_kernels\.(\w+)", "".join(SNIPPETS.values()))))


def laid(values, *strides):
    """A copy with exactly these strides, and NaN in its gaps."""
    extent = 1 + sum((size - 1) * stride for size, stride in zip(values.shape, strides, strict=True))
    return poison(values.new_empty(extent)).as_strided(values.shape, strides).copy_(values)


def among_layers(pages):
    """vLLM's cache of one layer of three."""
    return laid(pages, 3 * pages.stride(0), *pages.stride()[1:])


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)
