"""Argument checks that operations share. Each error names the argument."""

import inspect
import numbers
import operator
from collections.abc import Collection
from typing import Any

import torch

from .signature import Shape, Signature
from .tensors import ALIGNMENT as ALIGNMENT
from .tensors import require_tensor, rows_are_aligned

DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "fp8": torch.float8_e4m3fn,
    "int8": torch.int8,
    "int32": torch.int32,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()} | {torch.uint8: "fp8"}  # engines keep e4m3 as bytes
ACTIVATIONS = (torch.bfloat16, torch.float16)


def require_tensors(**arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, not {type(value).__name__}")


def require_optional_tensors(**arguments: object) -> None:
    require_tensors(**{name: value for name, value in arguments.items() if value is not None})


def require_matrix(name: str, tensor: torch.Tensor, dtypes: Collection[torch.dtype], device: torch.device) -> None:
    require_tensor(name, tensor, dtypes, device, ("rows", "columns"))


def checked_shape(signature: Signature, given: Shape) -> Shape:
    """A shape from keyword arguments. A dtype may be torch's or its name. What `dense_call` defaults may be absent."""
    names, dtypes = signature.names, signature.tensors.values()
    parameters = inspect.signature(signature.dense_call).parameters.values()
    required = {parameter.name for parameter in parameters if parameter.default is parameter.empty}
    if unknown := [name for name in given if name not in names]:
        raise TypeError(f"{signature.name} has no size named {unknown[0]}. It takes {', '.join(names)}.")
    if missing := [name for name in names if name not in given and name in required]:
        raise TypeError(f"the shape lacks {' and '.join(missing)}. {signature.name} takes {', '.join(names)}.")
    words = {*dtypes, *signature.compiled} - {parameter.name for parameter in parameters if parameter.annotation is int}
    sizes = {name: checked_size(name, value) for name, value in given.items() if name not in words}
    spelled = {name: _dtype_name(name, value, signature) for name, value in given.items() if name in dtypes}
    return {**given, **sizes, **spelled}


def _dtype_name(name: str, value: Any, signature: Signature) -> str:
    """`dtype` is the activations', and any other key is a cache's."""
    allowed = ("bf16", "fp16") if name == "dtype" else ("bf16", "fp16", signature.narrow_cache)
    spelling = DTYPE_NAMES.get(value) if isinstance(value, torch.dtype) else value
    if spelling not in allowed:
        raise ValueError(f"{name} must be {' or '.join(allowed)}, not {value!r}")
    return str(spelling)


def checked_size(name: str, value: Any) -> int:
    if isinstance(value, bool | torch.Tensor) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an int, not {type(value).__name__}")
    if value < 0:
        raise ValueError(f"{name} must not be negative, but it is {value}")
    return operator.index(value)


def require_real(name: str, value: object) -> None:
    if type(value) is not float and (isinstance(value, bool) or not isinstance(value, numbers.Real)):
        raise TypeError(f"{name} must be a float, not {type(value).__name__}")


def row_stride(matrix: torch.Tensor) -> int:
    """torch leaves the stride of a single row arbitrary."""
    return matrix.stride(0) if matrix.shape[0] > 1 else matrix.shape[1]


def is_aligned(matrix: torch.Tensor) -> bool:
    """Whether every row starts and ends on a 16-byte boundary, clear of the next."""
    return rows_are_aligned(matrix) and row_stride(matrix) >= matrix.shape[1]
