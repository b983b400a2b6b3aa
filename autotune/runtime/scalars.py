"""The checks of arguments that are not tensors. Each error names the argument."""

import math
import numbers
import operator
from typing import Any

LEAST_SCALE, MOST_SCALE = 2.0**-126, (2 - 2.0**-23) * 2.0**127  # the normal float32 values


def checked_size(name: str, value: Any) -> int:
    """A tensor is none, since reading it would wait for the device."""
    if isinstance(value, bool) or hasattr(value, "data_ptr") or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an int, not {type(value).__name__}")
    require_size(name, value)
    return operator.index(value)


def require_size(name: str, value: Any) -> None:
    if value < 0:
        raise ValueError(f"{name} must not be negative, but it is {value}")


def require_between(name: str, value: Any, low: int, high: int | None, place: str = "") -> None:
    if value < low or (high is not None and value > high):
        wanted = f"at least {low}" if high is None else f"from {low} to {high}"
        raise ValueError(f"{name} must be {wanted}, but it is {value}{place}")


def _real(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a float, not {type(value).__name__}")
    return math.inf if isinstance(value, int) and abs(value) >= 2**1023 else float(value)


def checked_scale(name: str, value: Any) -> float:
    if LEAST_SCALE <= (real := value if type(value) is float else _real(name, value)) <= MOST_SCALE:
        return real
    raise ValueError(f"{name} must be positive and finite as a float32, but it is {value}")


def checked_eps(name: str, value: Any) -> float:
    if 0 <= (real := value if type(value) is float else _real(name, value)) < math.inf:
        return real
    raise ValueError(f"{name} must be finite and not negative, but it is {value}")
